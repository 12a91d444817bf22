import sys

from protonverify.cli.main import main

sys.exit(main())
