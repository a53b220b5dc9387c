"""What every other package uses: errors, names, hashes, files, messages, options and label matrices."""
