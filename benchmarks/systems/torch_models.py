"""The workloads' models in PyTorch's own layers, with a job's initial weights."""

import torch
from torch import nn

from benchmarks.job import Job

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True  # cuDNN times its algorithms for each new shape
Params = dict[str, torch.Tensor]


def build(job: Job) -> nn.Module:
    """The job's model, for NCHW input."""
    params = {name: torch.tensor(array) for name, array in job.params.items()}
    if job.architecture == "stack":
        model: nn.Module = _stack(job, params)
    else:
        model = {"lstm": Lstm, "resnet": _resnet, "gpt2": Gpt2}[job.architecture](params)
    # Channels-last weights are the faster layout for these convolutions.
    return model.to(DEVICE, memory_format=torch.channels_last)


def _convolution(params: Params, name: str, stride: int, padding: int) -> nn.Conv2d:
    kernel, bias = params[f"{name}/kernel"], params.get(f"{name}/bias")
    layer = nn.Conv2d(*kernel.shape[2:], len(kernel), stride, padding, bias=bias is not None)
    weights = {"weight": kernel.permute(3, 2, 0, 1)}
    layer.load_state_dict(weights if bias is None else weights | {"bias": bias})
    return layer


def _dense(params: Params, name: str, channels: int = 1) -> nn.Linear:
    """`channels` are those of a flattened input, which PyTorch flattens channels first."""
    kernel = params[f"{name}/kernel"]
    weight = kernel.reshape(-1, channels, kernel.shape[1]).transpose(0, 1).reshape(kernel.shape)
    layer = nn.Linear(*kernel.shape)
    layer.load_state_dict({"weight": weight.T, "bias": params[f"{name}/bias"]})
    return layer


def _stack(job: Job, params: Params) -> nn.Sequential:
    modules: list[nn.Module] = []
    channels = 1
    for name in job.layers:
        if params[f"{name}/kernel"].ndim == 4:
            modules.append(_convolution(params, name, 1, job.padding))
            channels = modules[-1].out_channels
        else:
            modules += [*[nn.Flatten()] * (channels > 1), _dense(params, name, channels)]
            channels = 1
        modules += [*[nn.MaxPool2d(2)] * (name in job.pooled), nn.ReLU()]
    return nn.Sequential(*modules[:-1])


class Lstm(nn.Module):
    """LEAF's Shakespeare model. The second bias is fixed, and holds the forget gate's 1."""

    def __init__(self, params: Params) -> None:
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(params["embed/embedding"], freeze=False)
        units = len(params["lstm1/recurrent_kernel"])
        self.lstm = nn.LSTM(self.embed.embedding_dim, units, 2)
        self.head = _dense(params, "head")
        gates = torch.arange(4 * units).reshape(4, -1)[[0, 2, 1, 3]].ravel()  # to i, f, g, o
        for layer in range(2):
            own = {
                "weight_ih": params[f"lstm{layer + 1}/input_kernel"].T[gates],
                "weight_hh": params[f"lstm{layer + 1}/recurrent_kernel"].T[gates],
                "bias_ih": params[f"lstm{layer + 1}/bias"][gates],
                "bias_hh": torch.tensor([0.0, 1, 0, 0]).repeat_interleave(units),
            }
            self.lstm.load_state_dict({f"{k}_l{layer}": v for k, v in own.items()}, strict=False)
            getattr(self.lstm, f"bias_hh_l{layer}").requires_grad_(False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.embed(x.T))[0][-1])


def _unit(params: Params, name: str, stride: int) -> nn.Sequential:
    """A convolution and its group norm, which starts as the identity's scale and shift."""
    kernel = params[f"{name}/conv/kernel"]
    convolution = _convolution(params, f"{name}/conv", stride, len(kernel) // 2)
    return nn.Sequential(convolution, nn.GroupNorm(2, kernel.shape[-1]))


class _Block(nn.Module):
    def __init__(self, params: Params, name: str) -> None:
        super().__init__()
        narrows = f"{name}/shortcut/conv/kernel" in params
        self.first = _unit(params, f"{name}/first", 2 if narrows else 1)
        self.second = _unit(params, f"{name}/second", 1)
        self.shortcut = _unit(params, f"{name}/shortcut", 2) if narrows else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.shortcut(x) + self.second(self.first(x).relu_())).relu_()


def _resnet(params: Params) -> nn.Sequential:
    blocks = [_Block(params, f"stage{s}/blocks/{b}") for s in range(1, 5) for b in range(2)]
    stem = _unit(params, "stem", 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), _dense(params, "head")
    return nn.Sequential(*stem, *blocks, *head)


class Gpt2(nn.Module):
    """The GPT-2 of transformers with PEFT's adapters, and without dropout, as ours is."""

    def __init__(self, params: Params) -> None:
        import peft  # which only this model needs
        import transformers

        super().__init__()
        layers = [name.removesuffix("/lora_a") for name in params if name.endswith("/lora_a")]
        dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = transformers.GPT2Config(n_layer=len(layers), use_cache=False, **dropout)
        self.model = transformers.GPT2LMHeadModel(config).requires_grad_(False)
        for name, param in self.model.named_parameters():
            layer, _, kind = name.replace(".", "/").rpartition("/")
            kinds = ("kernel", "scale", "embedding") if kind == "weight" else (kind,)
            (own,) = {f"{layer}/{one}" for one in kinds} & params.keys()
            param.copy_(params[own])
        rank = len(params[f"{layers[0]}/lora_b"])
        lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, fan_in_fan_out=True)
        peft.get_peft_model(self.model, lora)  # in place
        for layer in layers:
            adapted = self.model.get_submodule(layer.replace("/", "."))
            adapted.lora_A["default"].load_state_dict({"weight": params[f"{layer}/lora_a"].T})
            adapted.lora_B["default"].load_state_dict({"weight": params[f"{layer}/lora_b"].T})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=x).logits
