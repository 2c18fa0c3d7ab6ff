"""What every other package needs: errors, options, records, files and the machine."""
