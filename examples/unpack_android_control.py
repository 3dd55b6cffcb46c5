"""Unpacks AndroidControl's TFRecord files into JSON Lines and screenshots, which `jori run gui` reads.

pip install tfrecord
python examples/unpack_android_control.py --splits splits.json --to android_control/ android_control-*
"""

import argparse
import json
from collections.abc import Container
from pathlib import Path

from tfrecord import example_pb2
from tfrecord.reader import tfrecord_iterator


def unpack(file: Path, folder: Path, wanted: Container[int]) -> None:
    with (folder / f"{file.name}.jsonl").open("w", encoding="utf-8") as lines:
        for record in tfrecord_iterator(str(file), compression_type="gzip"):
            features = example_pb2.Example.FromString(bytes(record)).features.feature
            if (episode := features["episode_id"].int64_list.value[0]) not in wanted:
                continue
            row = {"episode_id": episode, "goal": features["goal"].bytes_list.value[0].decode(), "screenshots": []}
            (folder / "images" / str(episode)).mkdir(parents=True, exist_ok=True)
            for number, screenshot in enumerate(features["screenshots"].bytes_list.value):
                row["screenshots"].append(path := f"images/{episode}/{number}.png")
                (folder / path).write_bytes(screenshot)
            for name in ("screenshot_widths", "screenshot_heights"):
                row[name] = list(features[name].int64_list.value)
            for name in ("actions", "step_instructions"):
                row[name] = [text.decode() for text in features[name].bytes_list.value]
            lines.write(json.dumps(row, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument(
        "--splits", type=Path, required=True, help="The dataset's splits.json. Its files mix the splits."
    )
    parser.add_argument("--split", default="train")
    parser.add_argument("--to", type=Path, required=True)
    arguments = parser.parse_args()
    arguments.to.mkdir(parents=True, exist_ok=True)
    episodes = set(json.loads(arguments.splits.read_text())[arguments.split])
    for file in arguments.files:
        unpack(file, arguments.to, episodes)
