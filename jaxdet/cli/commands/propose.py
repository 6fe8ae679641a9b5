"""`jaxdet propose`: lists the region proposals of selective search for an image."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from jaxdet.cli.options.output import OverwriteOption
from jaxdet.cli.output.console import format_count, stderr, stdout
from jaxdet.cli.output.files import OutputFiles, OutputSpec
from jaxdet.cli.output.formatting import format_box, round_box
from jaxdet.cli.output.json_encoding import encode_json
from jaxdet.cli.output.recognition import is_drawing_on, is_proposal_list

_JSON_OUTPUT = OutputSpec("propose --json", is_proposal_list)


def propose_regions(
    image_path: Annotated[Path, typer.Argument(metavar="IMAGE", help="An image file.")],
    mode: Annotated[
        str, typer.Option("--mode", metavar="MODE", help="The search mode: single, fast or quality.")
    ] = "fast",
    max_boxes: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="The maximum number of boxes. Default: 2,000, or 10,000 in quality mode."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="The seed of the random factor in the ranking.")] = 0,
    output_path: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="Write an image with the top boxes, numbered by rank.")
    ] = None,
    draw_count: Annotated[
        int, typer.Option("--show", metavar="N", min=1, help="The number of boxes that --out draws.")
    ] = 25,
    json_path: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the boxes as JSON.")] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Propose boxes that may contain objects, by selective search.

    Needs no model. Lists one box per line, best first.
    """
    import jaxdet
    from jaxdet.drawing.image_files import get_image_format

    if output_path:
        get_image_format(output_path)  # Rejects an unsupported suffix before the search.
    image = jaxdet.read_image(image_path)
    image_output = OutputSpec("propose --out", partial(is_drawing_on, image))
    outputs = OutputFiles([image_path], overwrite=overwrite)
    outputs.check_paths(image_output, [output_path])
    outputs.check_paths(_JSON_OUTPUT, [json_path])
    boxes = jaxdet.selective_search(image, mode, seed=seed, max_boxes=max_boxes).tolist()

    summary = format_count(len(boxes), "box")
    if json_path:
        records = [{"image": str(image_path), "box": round_box(box)} for box in boxes]
        outputs.write_file(_JSON_OUTPUT, json_path, encode_json(records))
    if output_path:
        top_boxes = boxes[:draw_count]
        labels = list(range(len(top_boxes)))
        ranks = [str(label + 1) for label in labels]
        annotated_image = jaxdet.drawing.draw_boxes(image, top_boxes, labels, classes=ranks)
        outputs.write_image(image_output, output_path, annotated_image)
        if len(top_boxes) < len(boxes):
            summary += f"; the output image shows the first {len(top_boxes):,}"
    stdout.print("\n".join(map(format_box, boxes)))
    stderr.print(summary)
