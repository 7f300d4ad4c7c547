#!/bin/sh
set -eu
for directory in "$@"; do
    tar -czf "$(basename "$directory")-$(date +%F).tar.gz" "$directory"
done
