"""Imported by the fork server alone, before its first fork."""

from greenroom.actors.process import prepare_fork_server
from greenroom.cli.pool import ENTRIES

prepare_fork_server(ENTRIES.values())
