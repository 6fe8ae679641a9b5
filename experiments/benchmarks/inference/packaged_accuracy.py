"""The accuracy of the packaged model on the test split of PASCAL VOC 2007.

It equals `jaxdet eval VOC2007 --split test --protocol voc07`. Use the result for reporting only, never for tuning.
"""

import itertools
from pathlib import Path

import jaxdet
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.tables import Column, Table

CLASSES_PER_ROW = 4


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--voc", type=Path, required=True, help="directory of PASCAL VOC 2007")
    arguments = parser.parse_args()
    if arguments.quick:
        dataset = jaxdet.read_dataset(arguments.voc, "val").select([0])
    else:
        dataset = jaxdet.read_dataset(arguments.voc, "test")
    metrics = jaxdet.evaluate(jaxdet.load_detector(), dataset, protocol="voc07")

    summary = Table(
        section="accuracy",
        title="The packaged model on VOC 2007 test",
        method=(
            "By the VOC07 protocol. The model was trained on trainval, and no choice was made on the test split. For "
            "VGG-16 trained on trainval, Ren et al. 2015 report 69.9."
        ),
        columns=[Column("Images"), Column("mAP", ".1f")],
    )
    summary.add_row(metrics.images, 100 * metrics.ap)
    per_class = Table(
        section="accuracy",
        title="The packaged model by class",
        method="From the same evaluation.",
        columns=[Column("Class"), Column("AP", ".1f")] * CLASSES_PER_ROW,
    )
    cells = []
    for name, average_precision in metrics.per_class.items():
        cells += [name, None if average_precision is None else 100 * average_precision]
    for row in itertools.batched(cells, len(per_class.columns)):
        per_class.add_row(*row)
    write_result([summary, per_class], parser, arguments)


if __name__ == "__main__":
    main()
