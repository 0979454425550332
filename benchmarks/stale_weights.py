"""Whether the integer weights of ordinary models' files tell the fresh ones from the stale ones.

Each model of `false_alarms.py` is lowered, and its file is checked without the export's quantizer:
against the model, and against the model with every weight moved by half a percent.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import torch

from one_case import check_once, open_session  # isort: split

from false_alarms import MODELS
from pytest_delegation.build.files import StageFiles
from stale_files import changed

CHANGE = 0.005


def verdict(result):
    found = result.against_model
    if found is None:
        return "not compared"
    return "passes" if found.matches else f"fails by its {found.known_by or 'outputs'}"


def main(prefixes, target, file):
    fresh, stale = Counter(), Counter()
    with open_session() as session:
        for name in (name for name in MODELS if name.startswith(prefixes)):
            torch.manual_seed(0)
            model, inputs, arguments = MODELS[name]()
            if target:
                arguments |= {"target": target, "layout": "channels_last", "quantizer": None}
            files = StageFiles(are_wanted=True)
            if not check_once(session, model, inputs, files=files, **arguments).passed:
                continue
            file.write_bytes(files.by_name["model.pte"])
            arguments |= {"program": file, "quantizer": None}
            found = [
                verdict(check_once(session, each, inputs, **arguments))
                for each in (model, changed(model, CHANGE))
            ]
            print(f"{name:<48}fresh {found[0]:<22}stale {found[1]}", flush=True)
            fresh[found[0]] += 1
            stale[found[1]] += 1
    print(f"Fresh: {dict(fresh.most_common())}\nStale: {dict(stale.most_common())}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=[""], help="beginnings of names, as in random/0"
    )
    parser.add_argument("--target", help="in the place of each model's own, such as cortex-m55")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(tuple(options.names), options.target, Path(folder, "model.pte"))
