import sys

from normsurgery.cli import main

sys.exit(main())
