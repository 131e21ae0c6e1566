"""Train a stack of plain PyTorch blocks with one changed line."""

import torch
from torch import nn

import fp8pass


def main() -> None:
    device, width, tokens = ("cuda", 2048, 2048) if torch.cuda.is_available() else ("cpu", 64, 16)
    layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
    model = nn.TransformerEncoder(layer, num_layers=2, enable_nested_tensor=False).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.006 / width**0.5)

    backend = fp8pass.compile_(model)

    for step in range(21):
        x = torch.randn(4, tokens, width, device=device)
        with torch.autocast(device, torch.bfloat16):
            loss = nn.functional.mse_loss(model(x), x)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    print(backend.report())


if __name__ == "__main__":
    main()
