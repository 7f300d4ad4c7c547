"""Fill-in-the-middle: converts text documents to examples whose middle part comes last."""
