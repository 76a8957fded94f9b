"""One log format for every process."""

import logging

log = logging.getLogger("greenroom")


def start_logging(speaker: str, level: str) -> None:
    logging.basicConfig(format=f"%(asctime)s %(levelname)s [{speaker}] %(message)s", datefmt="%m-%d %H:%M:%S")
    log.setLevel(level.upper())
