import sys

from lipfed_flwr.cli import main

sys.exit(main())
