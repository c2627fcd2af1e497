import sys

from specjax.cli.main import program

sys.exit(program())
