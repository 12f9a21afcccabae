"""Training scripts as people write them for one GPU. None knows of dp_patch, and each returns what it has learnt."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

BATCH = 8


def learnt(*models):
    return [dict(model.state_dict()) for model in models]


def image_classifier():
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(8 * 4 * 4, 5)),
    ).cuda()
    criterion, optimizer = nn.CrossEntropyLoss(), torch.optim.SGD(net.parameters(), 0.05, momentum=0.9)
    batches = [(torch.randn(BATCH, 3, 8, 8), torch.randint(5, (BATCH,))) for _ in range(3)]
    for images, labels in batches:
        optimizer.zero_grad()
        criterion(net(images.cuda()), labels.cuda()).backward()
        optimizer.step()
    with torch.no_grad():
        correct = sum(net.eval()(images.cuda()).argmax(1).eq(labels.cuda()).sum().item() for images, labels in batches)
    return correct, learnt(net)


def dcgan():
    generator = nn.Sequential(
        *(nn.ConvTranspose2d(6, 8, 4, bias=False), nn.BatchNorm2d(8), nn.ReLU(True)),
        *(nn.ConvTranspose2d(8, 1, 4, 2, 1, bias=False), nn.Tanh()),
    ).cuda()
    critic = nn.Sequential(
        *(nn.Conv2d(1, 8, 4, 2, 1, bias=False), nn.BatchNorm2d(8), nn.LeakyReLU(0.2, inplace=True)),
        *(nn.Conv2d(8, 1, 4, bias=False), nn.Sigmoid()),
    ).cuda()
    for_generator, for_critic = (torch.optim.SGD(net.parameters(), 0.05) for net in (generator, critic))
    criterion, label = nn.BCELoss(), torch.empty(BATCH, device="cuda")
    for _ in range(2):
        critic.zero_grad()
        criterion(critic(torch.randn(BATCH, 1, 8, 8).cuda()).view(-1), label.fill_(1)).backward()
        fake = generator(torch.randn(BATCH, 6, 1, 1, device="cuda"))
        criterion(critic(fake.detach()).view(-1), label.fill_(0)).backward()
        for_critic.step()
        generator.zero_grad()
        criterion(critic(fake).view(-1), label.fill_(1)).backward()
        for_generator.step()
    return fake.detach().cpu(), learnt(generator, critic)


class WordModel(nn.Module):
    def __init__(self, words, width):
        super().__init__()
        self.encoder, self.rnn = nn.Embedding(words, width), nn.LSTM(width, width, 2)
        self.decoder = nn.Linear(width, words)
        self.decoder.weight = self.encoder.weight

    def forward(self, words, hidden):
        output, hidden = self.rnn(self.encoder(words), hidden)
        return F.log_softmax(self.decoder(output).view(-1, self.decoder.out_features), dim=1), hidden


def word_language_model():
    model, text, steps = WordModel(30, 12).cuda(), torch.randint(30, (16, BATCH)).cuda(), 5  # time first
    hidden, total = tuple(model.encoder.weight.new_zeros(2, BATCH, 12) for _ in range(2)), 0.0
    for start in range(0, len(text) - 1, steps):
        model.zero_grad()
        output, hidden = model(text[start : start + steps], tuple(state.detach() for state in hidden))
        loss = F.nll_loss(output, text[start + 1 : start + steps + 1].view(-1))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for weight in model.parameters():
            weight.data.add_(weight.grad, alpha=-1)
        total += loss.item()
    return torch.tensor(total), learnt(model)


def diffusion_step():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"norm_num_groups": 2, "layers_per_block": 1, "block_out_channels": (4, 8)}
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **sizes
    )
    unet = diffusers.UNet2DModel(
        4, 4, 4, down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2, attention_head_dim=4, **sizes
    )
    vae, unet, scheduler = vae.requires_grad_(False).cuda(), unet.cuda(), diffusers.DDPMScheduler(50)
    optimizer = torch.optim.SGD(unet.parameters(), 0.05)
    latents = vae.encode(torch.randn(BATCH, 3, 8, 8).cuda()).latent_dist.sample()
    noise, times = torch.randn_like(latents), torch.randint(50, (BATCH,), device="cuda")
    F.mse_loss(unet(scheduler.add_noise(latents, noise, times), times).sample, noise).backward()
    optimizer.step()
    return vae.decode(latents).sample, learnt(unet)


def fine_tuning_loop():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, pad_token_id=0, **sizes)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        ids = torch.randint(3, 40, (BATCH, 6)).cuda()
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        model(**batch, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval().generate(**batch, max_new_tokens=4, do_sample=False), learnt(model)


def distillation():
    teacher, student = (nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 3)).cuda() for _ in range(2))
    optimizer = torch.optim.SGD(student.parameters(), 0.1)
    for _ in range(3):
        x = torch.randn(BATCH, 4).cuda()
        with torch.no_grad():
            targets = teacher(x).softmax(1)
        optimizer.zero_grad()
        F.kl_div(student(x).log_softmax(1), targets, reduction="batchmean").backward()
        optimizer.step()
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)
    return learnt(teacher, student)


SCRIPTS = [image_classifier, dcgan, word_language_model, diffusion_step, fine_tuning_loop, distillation]
