import numpy as np
import pytest
import tensorflow as tf

from .harness import case, fixed, floats, ints, raw, seed, table
from .numeric import values

seed(__name__)

GRIDS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
FILTERS = ["lanczos1", "lanczos3", "lanczos5", "gaussian", "box", "triangle", "keyscubic", "mitchellcubic"]
BOXES = np.float32([[0, 0, 1, 1], [0.9, 0.8, 0.1, 0.3], [-0.3, 0.2, 0.7, 1.4], [0.5, 0.5, 0.5, 0.5]])
TRANSFORMS = np.float32([[0.9, 0.4, -2.3, -0.3, 1.1, 0.6, 0, 0], [3, 0, -7.5, 0.5, 2, -6, -0.25, 0.1]])
COLOURS = np.float32([[[1, 1, 1], [0, 0, 0], [1, 1, 0], [0, 1, 1], [1, 0, 1]], floats(5, 3, low=0, high=1)])
WITH_INFINITY = np.where(np.arange(20)[:, None] == 9, np.float32(np.inf), floats(1, 11, 20, 3))
STEPS = {"strides": [1, 2, 1, 1], "rates": [1, 1, 2, 1]}


def resize(op, images, size, **options):
    return raw(op, images=images, size=size, **options)


def resize_gradient(op, size, **attributes):
    def build(x):
        y = getattr(tf.raw_ops, op.removesuffix("Grad"))(images=x, size=size, **attributes)
        return tf.gradients(y, x, y)

    return case(op, build, floats(2, 5, 4, 2))


def scaled(kernel_type, scale=(0.6, 1.7), size=(4, 9), **options):
    motion = {"scale": fixed(scale, "float32"), "translation": fixed([0.3, -1.2], "float32")}
    return resize("ScaleAndTranslate", floats(1, 7, 5, 2), size, **motion, kernel_type=kernel_type, **options)


def crop(image, size, boxes=BOXES, box_ind=(0, 1, 1, 0), **options):
    return raw(
        "CropAndResize", image=image, boxes=boxes, box_ind=np.int32(box_ind), crop_size=size, **options
    )


def crop_gradient(
    of, size=(3, 4), boxes=BOXES, box_ind=(0, 1, 1, 0), image=(2, 5, 6, 2), dtype="float32", **options
):
    if of == "Image":
        options |= {"image_size": fixed(image), "T": dtype}
    else:
        options["image"] = values(dtype, *image)
    grads = floats(len(boxes), *size, 2)
    return raw(f"CropAndResizeGrad{of}", grads=grads, boxes=boxes, box_ind=np.int32(box_ind), **options)


def warp(images, interpolation, fill_mode, transforms=TRANSFORMS, op="ImageProjectiveTransformV3", **options):
    fill = {"fill_value": np.float32(3.5)} if op.endswith("V3") else {}
    modes = {"interpolation": interpolation, "fill_mode": fill_mode}
    return raw(op, images=images, transforms=transforms, output_shape=[6, 7], **fill, **modes, **options)


def dilation_gradient(op, wrt):
    def build(*operands):
        y = tf.raw_ops.Dilation2D(input=operands[0], filter=operands[1], padding="SAME", **STEPS)
        return tf.gradients(y, operands[wrt], y)

    return case(op, build, floats(2, 5, 6, 2), fixed(floats(3, 2, 2)))


def to_every_size(op, **attributes):
    """Whether an index lands on one side of a pixel's edge or the other can hang on the last bit."""

    def build(x):
        return [getattr(tf.raw_ops, op)(images=x, size=[n, 48 - n], **attributes) for n in range(3, 48, 4)]

    return case(op, build, floats(1, 14, 26, 1))


def whole_image_crops(x):
    """Likewise whether the last row is inside the image."""
    return [
        tf.image.crop_and_resize(x, [[0, 0, 1, 1], [0.1, 0.3, 1, 1]], [0, 0], [n, n + 7])
        for n in range(6, 30, 4)
    ]


CASES = [
    *(
        resize(op, floats(2, 5, 6, 2), [8, 4], **grid)
        for op in ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic")
        for grid in GRIDS
    ),
    resize("ResizeBilinear", floats(1, 2, 2, 1), fixed([0, 2]), raises=True),
    resize("ResizeNearestNeighbor", ints(1, 3, 4, 2), [6, 16], half_pixel_centers=True),
    resize("ResizeArea", floats(2, 9, 4, 2), [4, 7]),
    resize_gradient("ResizeBilinearGrad", [9, 3], half_pixel_centers=True),
    scaled("lanczos3"),
    case("ScaleAndTranslate", lambda x: tf.image.resize(x, [13, 25], "lanczos3"), floats(1, 11, 20, 3)),
    case(
        "ScaleAndTranslate",
        lambda x: tf.image.resize(x, [5, 7], "bicubic", antialias=True),
        floats(1, 11, 20, 3),
    ),
    resize("ResizeArea", WITH_INFINITY, [4, 7], label="infinity"),
    crop(floats(2, 5, 6, 2), [3, 4], extrapolation_value=7.0),
    crop(floats(1, 5, 6, 2), [3, 4], raises=True),
    *(crop_gradient(of) for of in ("Image", "Boxes")),
    warp(floats(2, 4, 5, 2), "BILINEAR", "REFLECT", TRANSFORMS[1:]),
    raw("RGBToHSV", images=COLOURS),
    raw("AdjustHue", images=COLOURS, delta=np.float32(-0.3)),
    raw("AdjustContrastv2", images=floats(2, 3, 4, 2), contrast_factor=np.float32(1.6)),
    raw("ExtractImagePatches", images=floats(2, 5, 6, 2), ksizes=[1, 3, 2, 1], padding="SAME", **STEPS),
    raw("Dilation2D", input=floats(2, 5, 6, 2), filter=floats(3, 2, 2), padding="SAME", **STEPS),
    resize("ResizeArea", floats(1, 1, 4, 2), [5, 2], align_corners=True, label="one-row"),
]

SWEEP = [
    resize("ResizeBilinear", ints(1, 3, 4, 3, high=256, dtype="uint8"), fixed([1, 9]), align_corners=True),
    resize("ResizeBilinear", np.float32([np.inf, 1, 2, 3]).reshape(1, 2, 2, 1), [2, 2], label="same-size"),
    resize("ResizeNearestNeighbor", floats(0, 3, 4, 2), fixed([2, 5])),
    resize("ResizeArea", ints(1, 9, 4, 2), fixed([4, 1]), align_corners=True),
    resize_gradient("ResizeNearestNeighborGrad", [9, 3], align_corners=True),
    resize_gradient("ResizeBicubicGrad", [9, 3]),
    resize_gradient("ScaleAndTranslateGrad", [9, 3], scale=[1.8, 0.75], translation=[0.5, 0.0]),
    scaled("triangle", antialias=False),
    scaled("box", scale=(0, 1), raises=True),
    crop(ints(2, 5, 6, 1, dtype="uint8"), fixed([1, 5]), method="nearest"),
    crop(floats(2, 5, 6, 2), [3, 4], BOXES[:0], (), label="no-boxes"),
    warp(floats(2, 4, 5, 2), "BILINEAR", "CONSTANT"),
    warp(ints(2, 4, 5, 1, dtype="uint8"), "NEAREST", "WRAP"),
    warp(floats(2, 4, 5, 2), "NEAREST", "CONSTANT", op="ImageProjectiveTransformV2"),
    warp(floats(3, 4, 5, 2), "NEAREST", "CONSTANT", raises=True),
    raw("RGBToHSV", images=floats(2, 4), raises=True),
    raw("HSVToRGB", images=COLOURS),
    raw("AdjustSaturation", images=COLOURS, scale=np.float32(1.6)),
    raw("ExtractImagePatches", images=ints(1, 5, 6, 2), ksizes=[1, 2, 3, 1], padding="VALID", **STEPS),
    raw(
        "ExtractVolumePatches",
        input=floats(1, 3, 4, 3, 2),
        ksizes=[1, 2, 3, 2, 1],
        strides=[1, 1, 2, 1, 1],
        padding="SAME",
    ),
    raw("Dilation2D", input=ints(1, 5, 6, 2), filter=ints(2, 3, 2), padding="VALID", **STEPS),
    dilation_gradient("Dilation2DBackpropInput", 0),
    dilation_gradient("Dilation2DBackpropFilter", 1),
    *(to_every_size(op, **grid) for op in ("ResizeNearestNeighbor", "ResizeBilinear") for grid in GRIDS),
    case("CropAndResize", whole_image_crops, floats(1, 14, 27, 1)),
    *(scaled(name) for name in FILTERS),
    *(resize_gradient("ResizeBilinearGrad", [3, 11], **grid) for grid in GRIDS[:2]),
    resize_gradient("ResizeBicubicGrad", [3, 11], half_pixel_centers=True),
    *(warp(floats(2, 4, 5, 1), "BILINEAR", mode) for mode in ("WRAP", "NEAREST")),
    warp(ints(2, 4, 5, 1, high=99), "BILINEAR", "REFLECT"),
    warp(floats(2, 1, 1, 1, dtype="float64"), "NEAREST", "REFLECT"),
    *(
        resize(op, floats(1, 3, 4, 2, dtype="float16"), [5, 3])
        for op in ("ResizeBilinear", "ResizeNearestNeighbor")
    ),
    raw("RGBToHSV", images=floats(4, 3, dtype="float64")),
    raw("AdjustHue", images=floats(2, 2, 4, 3, high=255), delta=np.float32(0.9), tolerance=2e-4),  # of 255
    raw("AdjustSaturation", images=floats(2, 4, 3), scale=np.float32(0.5)),
    crop_gradient("Image", dtype="float16"),
    crop_gradient("Image", dtype="float64", method="nearest"),
    crop_gradient("Boxes", dtype="uint8"),
    *(
        crop_gradient(of, **options)
        for of in ("Image", "Boxes")
        for options in (
            {"size": (1, 3)},
            # The last bit decides whether the last row and column are inside.
            {
                "size": (14, 21),
                "image": (1, 14, 27, 2),
                "boxes": np.float32([[0, 0, 1, 1], [0.1, 0.3, 1, 1]]),
                "box_ind": (0, 0),
            },
            {"boxes": BOXES[:0], "box_ind": ()},
            {"box_ind": (0, 1, 2, 0), "raises": True},
            {"image": (2, 5, 6, 3), "raises": True},
            {"image": (2, 0, 6, 2), "raises": True},
            {"size": (0, 3), "raises": True},
        )
    ),
    warp(floats(2, 0, 5, 1), "BILINEAR", "REFLECT", label="no-pixels"),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))
