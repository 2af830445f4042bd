"""How to build and start a program with Debian's Open MPI and with conda-forge's."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from installs import call, conda_environment

CONDA = "openmpi=5.0.11"
# Open MPI 5 refuses to use only loopback while there is another interface, so all contenders get a network with none.
ON_LOOPBACK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
ENV = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo",
    # UCX is not used here, yet hooking mmap for it would take 0.4 s of each start of conda-forge's build.
    "UCX_MEM_MMAP_HOOK_MODE": "none",
}


@dataclass(frozen=True)
class OpenMPI:
    """One installation."""

    name: str
    tools: Path

    def build(self, source: str, folder: Path) -> str:
        """Compiles a C file that lies beside this one."""
        program = folder / f"{Path(source).stem}-{self.name.split()[-1]}"
        call(self.tools / "mpicc", "-O2", "-o", program, Path(__file__).with_name(source), env={"OMPI_CC": "cc"})
        return str(program)

    def mpirun(self, btl: str = "vader", ranks: int = 2) -> list[str]:
        settings = {"pml": "ob1", "btl": f"self,{btl}", "btl_tcp_if_include": "lo"}
        mca = [word for name, value in settings.items() for word in ("--mca", name, value)]
        # Where the two cores are threads of one, Open MPI would otherwise find too few.
        placing = ["--use-hwthread-cpus", "--oversubscribe"]
        return [str(self.tools / "mpirun"), "--allow-run-as-root", *placing, "-n", str(ranks), *mca]


def installations() -> list[OpenMPI]:
    mpicc = shutil.which("mpicc")
    if not mpicc or not shutil.which("ip") or not shutil.which("micromamba"):
        raise SystemExit("this row needs micromamba, and: apt-get install openmpi-bin libopenmpi-dev iproute2")

    found = []
    for tools in (Path(mpicc).parent, conda_environment("openmpi", CONDA) / "bin"):
        version = re.findall(r"\d+\.\d+\.\d+", call(tools / "mpirun", "--version"))[0]
        found.append(OpenMPI(f"Open MPI {version}", tools))
    return found


def lead_over_faster(times: dict[str, list[float]]) -> list[float]:
    """How many times as fast as the faster Open MPI Lockstep was, in each round."""
    theirs = zip(*(each for name, each in times.items() if name.startswith("Open MPI")), strict=True)
    return [min(both) / ours for both, ours in zip(theirs, times["Lockstep"], strict=True)]
