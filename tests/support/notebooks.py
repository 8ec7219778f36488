"""Runs the notebooks. As a program it runs them at full size, and stores their outputs."""

import argparse
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "notebooks"


def read(path):
    return nbformat.read(path, as_version=4)


def execute(path, **parameters):
    """`parameters` replace the values that the cell tagged "parameters" sets."""
    notebook = read(path)
    for name, value in parameters.items():
        (cell,) = (c for c in notebook.cells if "parameters" in c.metadata.get("tags", ()))
        assert f"{name} = " in cell.source, name
        cell.source += f"\n{name} = {value!r}"
    client = NotebookClient(notebook, timeout=900, record_timing=False, coalesce_streams=True)
    client.km = client.create_kernel_manager()
    # This Python, whichever kernels the user has installed.
    client.km.kernel_spec.argv[0] = sys.executable
    with tempfile.TemporaryDirectory() as folder:
        client.km.transport, client.km.ip = "ipc", f"{folder}/kernel"  # so no port is opened
        return client.execute(cleanup_kc=True)


def main():
    parser = argparse.ArgumentParser(prog="make notebooks ARGS=", description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")))
    for path in parser.parse_args().paths:
        print(path.name, flush=True)
        notebook = execute(path)
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            # Progress bars and the hub's notices say nothing of the results.
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        nbformat.write(notebook, path)


if __name__ == "__main__":
    main()
