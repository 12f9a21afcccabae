"""Real architectures at tiny sizes. Each entry makes a model and the arguments of its call."""

import torch
import transformers as hf
from torch import nn

ROWS, LENGTH, WORDS = 8, 10, 50
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
TEXT = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **SIZES}
DECODER = {**TEXT, "num_key_value_heads": 1, "head_dim": 16}
VISION = {**SIZES, "image_size": 24, "patch_size": 8}
SEQ2SEQ = {"d_model": 32, "vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ |= {"decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}
SPEECH = {**TEXT, "conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (4, 3), "num_conv_pos_embeddings": 4}
SPEECH |= {"num_conv_pos_embedding_groups": 2}
T5 = {"d_kv": 6, "d_ff": 48, "decoder_start_token_id": 0, "num_decoder_layers": 2, **TEXT}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {**EXPERTS, "num_experts": 12, "num_experts_per_tok": 6, "shared_expert_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 4},
    "deepseek_v3": {**EXPERTS, "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
    | {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 8}
    | {"num_key_value_heads": 2},
}


def words():
    return torch.randint(3, WORDS, (ROWS, LENGTH))


def text():
    mask = torch.arange(LENGTH) < torch.randint(4, LENGTH + 1, (ROWS, 1))
    return {"input_ids": words() * mask, "attention_mask": mask.long()}


def labelled_text():
    return text() | {"labels": words().masked_fill(torch.rand(ROWS, LENGTH) < 0.3, -100)}


def classes():
    return {"labels": torch.arange(ROWS) % 2}


def images(size=24):
    return {"pixel_values": torch.randn(ROWS, 3, size, size)}


def sound():
    mask = torch.arange(130) < torch.randint(100, 131, (ROWS, 1))
    return {"input_values": torch.randn(ROWS, 130), "attention_mask": mask.long(), "labels": words()[:, :4]}


def auto(kind, family, inputs, **config):
    return lambda: (getattr(hf, f"AutoModel{kind}").from_config(hf.AutoConfig.for_model(family, **config)), inputs())


def masked(family, **config):
    return auto("ForMaskedLM", family, labelled_text, **TEXT | config)


def causal(family, **config):
    return auto("ForCausalLM", family, labelled_text, **config)


def classifier(family, size=24, **config):
    return auto("ForImageClassification", family, lambda: images(size) | classes(), **config)


def two_towers(family, **config):
    def inputs():
        return text() | images() | {"return_loss": True}

    return auto("", family, inputs, text_config=TEXT, vision_config=VISION, **config)


def resnet(*stages):
    return {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4} | {
        "out_indices": list(stages)
    }


def detector(family, *stages, **config):
    sizes = {name: value for name, value in SEQ2SEQ.items() if name.startswith(("d_", "encoder_", "decoder_"))}
    sizes |= {"decoder_layers": 2, "num_queries": 6, "backbone_config": resnet(*stages)}
    return auto("ForObjectDetection", family, lambda: images(64), **sizes | config)


def mixture(family, implementation):
    def make():
        config = hf.AutoConfig.for_model(family, **DECODER | MIXTURES[family])
        return hf.AutoModelForCausalLM.from_config(config, experts_implementation=implementation), labelled_text()

    return make


def unet(conditional):
    def make():
        import diffusers

        kind = "CrossAttn" if conditional else "Attn"
        options = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4, "attention_head_dim": 4}
        options |= {"down_block_types": ("DownBlock2D", f"{kind}DownBlock2D")}
        options |= {"up_block_types": (f"{kind}UpBlock2D", "UpBlock2D"), "in_channels": 3, "out_channels": 3}
        inputs = {"sample": torch.randn(ROWS, 3, 12, 12), "timestep": torch.randint(100, (ROWS,))}
        if not conditional:
            return diffusers.UNet2DModel(**options), inputs
        inputs |= {"encoder_hidden_states": torch.randn(ROWS, 5, 6), "timestep": 7}
        return diffusers.UNet2DConditionModel(cross_attention_dim=6, **options), inputs

    return make


def autoencoder():
    import diffusers

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    model = diffusers.VQModel(block_out_channels=(8, 8), norm_num_groups=4, num_vq_embeddings=20, **blocks)
    return model, {"sample": torch.randn(ROWS, 3, 12, 12)}


def diffusion_transformer():
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 6, "num_layers": 2, "sample_size": 6, "in_channels": 3}
    inputs = {"hidden_states": torch.randn(ROWS, 3, 6, 6), "timestep": torch.arange(ROWS)}
    return diffusers.DiTTransformer2DModel(**sizes), inputs | {"class_labels": torch.arange(ROWS)}


class Dcgan(nn.Module):
    """The critic sees real and generated images as one batch, and pays a gradient penalty."""

    def __init__(self):
        super().__init__()
        up = [nn.ConvTranspose2d(5, 12, 3), nn.BatchNorm2d(12), nn.ReLU(True), nn.ConvTranspose2d(12, 3, 4, 4)]
        down = [nn.utils.spectral_norm(nn.Conv2d(3, 12, 4, 2)), nn.InstanceNorm2d(12), nn.LeakyReLU(0.2, True)]
        self.generator = nn.Sequential(*up, nn.Tanh())
        self.critic = nn.Sequential(*down, nn.Conv2d(12, 1, 5), nn.Flatten())

    def forward(self, noise, real):
        fake = self.generator(noise)
        on_real, on_fake = self.critic(torch.cat([real, fake])).chunk(2)
        between = (0.3 * real + 0.7 * fake).detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        return {"loss": (on_fake - on_real).mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()}


class Modulated(nn.Module):
    """StyleGAN's convolution, which folds the batch into the groups."""

    def __init__(self):
        super().__init__()
        self.style, self.start = nn.Linear(5, 6), nn.Parameter(torch.randn(1, 6, 12, 12))
        self.weight = nn.Parameter(torch.randn(1, 7, 6, 3, 3))

    def forward(self, noise):
        weight = self.weight * self.style(noise).view(-1, 1, 6, 1, 1)
        weight = weight * torch.rsqrt(weight.pow(2).sum([2, 3, 4]) + 1e-8).view(-1, 7, 1, 1, 1)
        image = self.start.repeat(len(noise), 1, 1, 1).view(1, -1, 12, 12)
        image = nn.functional.conv2d(image, weight.view(-1, 6, 3, 3), padding=1, groups=len(noise))
        return {"image": nn.functional.interpolate(image.view(-1, 7, 12, 12), scale_factor=2, mode="bilinear")}


ARCHITECTURES = {
    "bert": masked("bert"),
    "roberta": masked("roberta"),
    "albert": masked("albert", embedding_size=12),
    "electra": masked("electra", embedding_size=12),
    "distilbert": masked("distilbert", hidden_dim=48),
    "deberta-v2": masked("deberta-v2", relative_attention=True, max_relative_positions=7, pos_att_type=["c2p", "p2c"]),
    "modernbert": masked("modernbert", cls_token_id=1, sep_token_id=2),
    "mpnet": masked("mpnet"),
    "bert for questions": auto(
        "ForQuestionAnswering",
        "bert",
        lambda: text() | {"start_positions": torch.arange(ROWS), "end_positions": torch.arange(ROWS)},
        **TEXT,
    ),
    "gpt2": causal("gpt2", **TEXT),
    "gpt2 for classes": auto("ForSequenceClassification", "gpt2", lambda: text() | classes(), **TEXT),
    "gpt_neox": causal("gpt_neox", **TEXT),
    "gptj": causal("gptj", rotary_dim=4, **TEXT),
    "opt": causal("opt", ffn_dim=48, **TEXT),
    "bloom": causal("bloom", **TEXT),
    "falcon": causal("falcon", **TEXT),
    "llama": causal("llama", **DECODER),
    "llama, eager attention": causal("llama", attn_implementation="eager", **DECODER),
    "mistral": causal("mistral", sliding_window=4, **DECODER),
    "qwen3": causal("qwen3", **DECODER),
    "gemma2": causal("gemma2", **DECODER),
    "phi3": causal("phi3", **DECODER),
    "mamba": causal("mamba", use_cache=False, state_size=4, **TEXT),
    "t5": auto("ForSeq2SeqLM", "t5", labelled_text, **T5),
    "switch": auto(
        "ForSeq2SeqLM", "switch_transformers", labelled_text, num_experts=4, num_sparse_encoder_layers=2, **T5
    ),
    "jetmoe": causal("jetmoe", num_key_value_heads=1, kv_channels=16, **TEXT),
    "bart": auto("ForSeq2SeqLM", "bart", labelled_text, **SEQ2SEQ),
    "xlnet": causal("xlnet", d_model=32, n_head=2, d_head=16, d_inner=48, n_layer=2, vocab_size=WORDS),
    "vit": classifier("vit", **VISION),
    "beit": classifier("beit", use_relative_position_bias=True, **VISION),
    "dinov2": classifier("dinov2", **VISION),
    "swin": classifier(
        "swin", image_size=24, patch_size=2, embed_dim=6, depths=[2, 2], num_heads=[1, 2], window_size=3
    ),
    "resnet": classifier("resnet", embedding_size=6, hidden_sizes=[12, 20], depths=[1, 1]),
    "convnext": classifier("convnext", hidden_sizes=[6, 12], depths=[1, 1], num_stages=2),
    "mobilenet_v2": classifier("mobilenet_v2", size=33, depth_multiplier=0.1, finegrained_output=False),
    "segformer": auto(
        "ForSemanticSegmentation",
        "segformer",
        lambda: images(32) | {"labels": torch.randint(2, (ROWS, 32, 32))},
        hidden_sizes=[6, 6, 10, 16],
        depths=[1] * 4,
        num_attention_heads=[1, 2, 5, 2],
        decoder_hidden_size=6,
    ),
    "detr": detector("detr", 4),
    "deformable detr": detector("deformable_detr", 3, 4, num_feature_levels=2),
    "upernet": auto(
        "ForSemanticSegmentation",
        "upernet",
        lambda: images(64) | {"labels": torch.randint(2, (ROWS, 64, 64))},
        backbone_config=resnet(1, 2, 3, 4),
        hidden_size=8,
        use_auxiliary_head=False,
    ),
    "sam": auto(
        "",
        "sam",
        lambda: images(32) | {"input_points": torch.rand(ROWS, 1, 2, 2) * 32},
        vision_config={**VISION, "image_size": 32, "output_channels": 32, "num_pos_feats": 16, "mlp_dim": 16}
        | {"window_size": 2, "global_attn_indexes": [1]},
        prompt_encoder_config={"hidden_size": 32, "image_size": 32, "patch_size": 8},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 16, "num_attention_heads": 2, "iou_head_hidden_dim": 8},
    ),
    "videomae": auto(
        "ForVideoClassification",
        "videomae",
        lambda: {"pixel_values": torch.randn(ROWS, 4, 3, 24, 24)} | classes(),
        num_frames=4,
        **VISION,
    ),
    "clip": two_towers("clip", projection_dim=6),
    "siglip": two_towers("siglip"),
    "wav2vec2": auto("ForCTC", "wav2vec2", sound, **SPEECH),
    "hubert": auto("ForCTC", "hubert", sound, ctc_loss_reduction="mean", **SPEECH),
    "wavlm": auto("ForCTC", "wavlm", sound, **SPEECH),
    "conformer": auto("ForCTC", "wav2vec2-conformer", sound, conv_depthwise_kernel_size=3, **SPEECH),
    "whisper": auto(
        "ForSpeechSeq2Seq",
        "whisper",
        lambda: {"input_features": torch.randn(ROWS, 5, 30), "labels": words()},
        num_mel_bins=5,
        max_source_positions=15,
        **SEQ2SEQ,
    ),
    "unet": unet(conditional=False),
    "conditional unet": unet(conditional=True),
    "vq autoencoder": autoencoder,
    "diffusion transformer": diffusion_transformer,
    "dcgan": lambda: (Dcgan(), {"noise": torch.randn(ROWS, 5, 1, 1), "real": torch.randn(ROWS, 3, 12, 12)}),
    "stylegan": lambda: (Modulated(), {"noise": torch.randn(ROWS, 5)}),
}

STATIC = {"cache_implementation": "static", "disable_compile": True}
LINEAR_ATTENTION = {f"linear_{name}_head_dim": 8 for name in ("key", "value")}
LINEAR_ATTENTION |= {f"linear_num_{name}_heads": 2 for name in ("key", "value")}
LINEAR_ATTENTION |= {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
# Each has a model with its kind of cache, and the options of `generate`.
GENERATORS = {
    "dynamic cache": (causal("llama", **DECODER), {"repetition_penalty": 1.2}),
    "beams": (causal("llama", **DECODER), {"num_beams": 3}),
    "static cache": (causal("llama", **DECODER), STATIC),
    "sliding window": (causal("mistral", sliding_window=4, **DECODER), {}),
    "static sliding window": (causal("gemma2", sliding_window=12, **DECODER), STATIC),
    "encoder and decoder": (ARCHITECTURES["bart"], {"num_beams": 2}),
    "state space": (causal("mamba", state_size=4, **TEXT), {}),
    "linear attention": (causal("qwen3_next", **DECODER, **LINEAR_ATTENTION), {}),
    "experts": (mixture("mixtral", "eager"), {}),
}
