"""Prints the name of this machine's series in asv: its kind of processor, and how many it has.

A hosted runner has a new host name for each job and one of several processors. A ratio depends on
the processor.
"""

import re


def series(cpu: str, arch: str, num_cpu: str, **_: str) -> str:
    """The name is also a folder, a word in a command and text on the site."""
    return "-".join(re.findall(r"[a-z0-9.]+", f"{arch} {cpu} x{num_cpu}".lower()))


if __name__ == "__main__":
    from asv.machine import Machine

    print(series(**Machine.get_defaults()))
