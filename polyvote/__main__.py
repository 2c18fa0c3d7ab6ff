"""`python -m polyvote`, the same as the `polyvote` command."""

from polyvote.app.cli import main

main()
