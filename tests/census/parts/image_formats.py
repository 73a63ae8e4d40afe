"""The forms in which processors hand two images to a model, one for each row of the text."""

import torch

from tests.census.parts.inputs import BATCH, padding_mask, text
from tests.census.parts.shrinking import WIDTH

PATCH, SIDE = 4, 16
GRIDS = [[1, 4, 4], [1, 2, 4]]
PATCHES = 24


def images(config):
    grid = hasattr(getattr(config, "vision_config", None), "spatial_merge_size")
    return _FORMATS.get(config.model_type, _patches if grid else _whole)(config)


def beside_text(config, inputs):
    """What depends on the text's length as well."""
    length = inputs["input_ids"].shape[1]
    after_image = (torch.arange(length) >= 2).long().expand(BATCH, length)
    latents = getattr(config, "latent_query_num", 0)
    return {
        "image_attention_mask": after_image[..., None],
        "cross_attention_mask": after_image[..., None, None] * torch.tensor([[1, 1]]),
        "image_embeds_position_mask": after_image * (torch.arange(length) < 2 + latents),
        "bbox": torch.rand(BATCH, length, 4).sort().values,
    } | {f"{part}_{k}": x for part in ("qformer", "protein") for k, x in text(6).items()}


def _whole(config, side=SIDE):
    return {
        "pixel_values": torch.randn(BATCH, 3, side, side),
        "image_sizes": torch.tensor([[side, side]] * BATCH),
    }


def _cropped(config):
    return _whole(config) | {"image_sizes": torch.tensor([[SIDE, SIDE], [SIDE // 2, SIDE]])}


def _patches(config):
    """The patches of both images in one list, each flat."""
    frames = getattr(config.vision_config, "temporal_patch_size", 1)
    frames = getattr(config.vision_config, "patch_temporal", frames)
    return {
        "pixel_values": torch.randn(PATCHES, frames * 3 * PATCH**2),
        "image_grid_thw": torch.tensor(GRIDS),
        "image_grid_hw": torch.tensor(GRIDS)[:, 1:],
        "image_merge_sizes": torch.tensor([2, 2]),
    }


def _square_patches(config):
    return _patches(config) | {"pixel_values": torch.randn(PATCHES, 3, PATCH, PATCH)}


def _merged_patches(config):
    pixels = torch.randn(PATCHES // 4, 2 * PATCH, 2 * PATCH, 3)
    return {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 2, 2], [1, 1, 2]])}


def _cameras(config):
    """For a robot's policy, which also takes its state, and the noise that it is to remove."""
    return _one_in_a_list(config) | {
        "pixel_attention_mask": torch.ones(BATCH, 1, dtype=torch.bool),
        "state": torch.randn(BATCH, config.max_action_dim),
        "noise": torch.randn(BATCH, config.chunk_size, config.max_action_dim),
        "timestep": torch.rand(BATCH),
    }


def _strip(config):
    """The patches of both images side by side."""
    return {
        "pixel_values": torch.randn(1, 3, PATCH, 48 * PATCH),
        "target_sizes": torch.tensor([[4, 8], [4, 4]], dtype=torch.int32),
    }


def _any_resolution(config):
    """An overview and two tiles for one image, and an overview and one tile for the other."""
    return {
        "pixel_values": torch.randn(BATCH, 3, 3, SIDE, SIDE),
        "image_sizes": torch.tensor([[12, 2 * SIDE], [SIDE, SIDE]]),
    }


def _padded_list(config):
    """Room for two images in each row. The second is blank, and the last first one is narrow."""
    pixels = torch.randn(BATCH, 2, 3, SIDE, SIDE)
    mask = torch.ones(BATCH, 2, SIDE, SIDE, dtype=torch.bool)
    pixels[:, 1], mask[-1, 0, :, SIDE // 2 :] = 0, False
    return {"pixel_values": pixels, "pixel_attention_mask": mask}


def _one_in_a_list(config):
    return {"pixel_values": torch.randn(BATCH, 1, 3, SIDE, SIDE)}


def _tiles(config):
    return {
        "pixel_values": torch.randn(BATCH, 1, 2, 3, SIDE, SIDE),
        "aspect_ratio_ids": torch.tensor([[2], [1]]),
        "aspect_ratio_mask": torch.tensor([[[1, 1]], [[1, 0]]]),
    }


def _padded_patches(config):
    """Each image's patches in a row of their own, with their places."""
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).repeat(BATCH, 1, 1)
    mask = padding_mask(16, 8)
    return {
        "pixel_values": torch.rand(BATCH, 16, 3 * PATCH**2),
        "pixel_attention_mask": mask,
        "spatial_shapes": torch.tensor(GRIDS)[:, 1:],
        "image_position_ids": places.flip(-1).masked_fill(mask[..., None] == 0, -1),
    }


def _numbered_patches(config):
    """Each patch begins with its row and column, counted from one. Padding is zero."""
    places = torch.cartesian_prod(torch.arange(1, 4), torch.arange(1, 5)).repeat(BATCH, 1, 1)
    patches = torch.cat([places, torch.randn(BATCH, 12, WIDTH)], -1)
    return {"flattened_patches": patches * padding_mask(12)[..., None]}


def _with_local_views(config):
    """Only the first image has them."""
    return _whole(config, 64) | {
        "pixel_values_local": torch.randn(2, 3, 32, 32),
        "num_local_patches": [2, 0],
        "patches_grid": torch.tensor([[2, 1], [1, 1]]),
    }


def _pooled_crops(config):
    return {
        "pixel_values": torch.randn(BATCH, 16, 3 * PATCH**2),
        "image_token_pooling": torch.arange(16).view(4, 4).repeat(BATCH, 1),
        "image_grids": torch.tensor([[2, 2, 0, 0]] * BATCH),
        "image_position_ids": torch.cartesian_prod(*map(torch.arange, (1, 4, 4))).repeat(
            BATCH, 1, 1
        ),
        "image_num_crops": torch.tensor([1, 1]),
    }


def _each(model_types, make):
    return dict.fromkeys(model_types.split(), make)


_FORMATS = {
    **_each("mistral3 mistral_large4 lighton_ocr", _cropped),
    **_each("muse_glimmer muse_spark video_llama_3 nemotron_h_omni", _patches),
    **_each("paddleocr_vl kimi_k25", _square_patches),
    **_each("minicpm_ocr minicpmv4_6 minicpmv4_7", _strip),
    **_each("llava_next llava_next_video llava_onevision granite4_vision", _any_resolution),
    **_each("idefics2 idefics3 smolvlm", _padded_list),
    **_each("idefics instructblipvideo", _one_in_a_list),
    **_each("mllama", _tiles),
    **_each("lfm2_vl gemma4 gemma4_unified diffusion_gemma", _padded_patches),
    **_each("pix2struct kosmos-2.5", _numbered_patches),
    **_each("deepseek_ocr2 unlimited_ocr step3p7", _with_local_views),
    **_each("molmo2 molmo3", _pooled_crops),
    **_each("mistral4 evolla", lambda config: {}),
    **_each("pi0 pi05", _cameras),
    **_each("inkling2 inkling2_loop", _merged_patches),
    "granite_docling": lambda config: (
        _padded_list(config) | {"pixel_attention_mask": torch.tensor([[True, False]] * BATCH)}
    ),
    "inkling_mm_model": lambda config: {"pixel_values": torch.randn(6, 2, PATCH, PATCH, 3)},
    "llava": lambda config: {"pixel_values": torch.randn(BATCH, 3, SIDE, SIDE)},
    "florence2": lambda config: _whole(config, 64),
    "fuyu": lambda config: {"pixel_values": torch.randn(BATCH, 4, 3 * PATCH**2)},
    "deepseek_vl_hybrid": lambda config: (
        _whole(config) | {"high_res_pixel_values": torch.randn(BATCH, 3, SIDE, SIDE)}
    ),
}
