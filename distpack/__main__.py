from distpack.cli import main

raise SystemExit(main())
