"""Rows as tables, for the terminal and for the docs."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.harness.contenders import BASELINE, DEFAULT
from bench.harness.rows import Row, succeeded

MISSING = "-"


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    body: Sequence[Sequence[str]]
    labels: int = 1  # how many leading columns hold names; the others hold numbers

    def plain(self) -> str:
        lines = [self.header, *self.body]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        formats = [f"{'<' if index < self.labels else '>'}{width}" for index, width in enumerate(widths)]
        return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)

    def markdown(self) -> str:
        rule = ["---" if index < self.labels else "---:" for index in range(len(self.header))]
        return "\n".join(f"| {' | '.join(line)} |" for line in [self.header, rule, *self.body])


def cell(row: Row, template: str) -> str:
    """Fills in a format string from the row, if the row has every field that it names."""
    fields = {name: value for name, value in row.items() if value is not None}
    fields |= {name.removesuffix("bytes") + "gb": n / 1e9 for name, n in fields.items() if name.endswith("_bytes")}
    try:
        return template.format_map(fields)
    except KeyError:
        return "failed" if "failure" in row else MISSING


def listing(rows: Sequence[Row], columns: dict[str, str], labels: int = 1) -> Table:
    """One line per row; `columns` maps each heading to a format string."""
    return Table(list(columns), [[cell(row, template) for template in columns.values()] for row in rows], labels)


def models(rows: Sequence[Row]) -> Table:
    columns = {
        "Workload": "{workload}",
        "Contender": "{contender}",
        "Step ms": "{step_ms:.2f}",
        "Host ms": "{host_ms:.2f}",
        "Spread": "{spread:.1%}",
        "Speed-up": "{speedup:.3f}",
        "Matmul / attn / other ms": "{matmul_ms:.1f} / {attention_ms:.1f} / {other_ms:.1f}",
        "Peak GB": "{peak_gb:.2f}",
        "Saved GB": "{saved_gb:.2f}",
        "Err out": "{output_error:.4f}",
        "Err dX": "{input_grad_error:.4f}",
        "Err dW": "{weight_grad_error:.4f}",
        "Compile s": "{compile_s:.0f}",
        "FP8 layers": "{converted}/{linears}",
    }
    return listing(rows, columns, labels=2)


def headline(rows: Sequence[Row]) -> Table:
    """The default recipe on each workload, beside torchao."""
    by_workload: dict[str, dict[str, Row]] = {}
    for row in succeeded(rows):
        by_workload.setdefault(row["workload"], {})[row["contender"]] = row
    contenders = [DEFAULT, "torchao-tensorwise", "torchao-rowwise", "torchao-rowwise_with_gw_hp"]
    body = []
    for workload, group in by_workload.items():
        if DEFAULT in group and BASELINE in group:
            speedups = [cell(group.get(name, {}), "{speedup:.2f}x") for name in contenders]
            saved = group[DEFAULT]["saved_bytes"] / group[BASELINE]["saved_bytes"]
            body.append([workload, *speedups, f"{saved:.2f}x"])
    names = [name.replace("-", " ") for name in contenders]
    return Table(["Speed-up over compiled bf16", *names, "fp8pass: saved for backward"], body)


def sweep_points(rows: Sequence[Row]) -> Table:
    columns = {"Width": "{width}", "Tokens": "{tokens}", "bf16 ms": "{bf16_ms:.3f}"}
    for name in ("fp8pass", "always"):
        if any(f"{name}_ms" in row for row in rows):
            columns |= {
                f"{name} ms": f"{{{name}_ms:.3f}}",
                f"{name} speed-up": f"{{{name}_speedup:.3f}}",
                f"{name} spread": f"{{{name}_spread:.1%}}",
                f"{name} layers": f"{{{name}_converted}}/{{linears}}",
            }
    return listing(sorted(rows, key=lambda row: (row["width"], row["tokens"])), columns, labels=0)


def sweep(rows: Sequence[Row]) -> Table:
    """The default's speed-up and converted layers, widths down and tokens across."""
    points = {(row["width"], row["tokens"]): row for row in rows}
    widths, tokens = sorted({width for width, _ in points}), sorted({count for _, count in points})
    template = "{fp8pass_speedup:.2f}x ({fp8pass_converted}/{linears})"
    body = [[str(width), *(cell(points.get((width, n), {}), template) for n in tokens)] for width in widths]
    return Table(["Width", *(f"{n} tokens" for n in tokens)], body)


def convergence(rows: Sequence[Row]) -> Table:
    columns = {
        "Run": "{run}",
        "FP8 layers": "{converted}/{linears}",
        "Final training loss": "{training_loss:.4f}",
        "Held-out loss": "{held_out_loss:.4f}",
        "Against bf16": "{gap:+.2%} ± {gap_error:.2%}",
        "Held-out loss, evaluated in bf16": "{held_out_loss_in_bf16:.4f}",
    }
    return listing(rows, columns)


def inference(rows: Sequence[Row]) -> Table:
    columns = {
        "Workload": "{workload}",
        "Contender": "{contender}",
        "Tokens": "{tokens}",
        "ms": "{ms:.3f}",
        "Host ms": "{host_ms:.2f}",
        "Spread": "{spread:.1%}",
        "Speed-up": "{speedup:.2f}",
        "Error": "{error:.4f}",
        "Compile s": "{compile_s:.0f}",
        "Quantized layers": "{converted}/{linears}",
    }
    return listing(rows, columns, labels=2)


def float8_inference(rows: Sequence[Row]) -> Table:
    """The default frozen recipe on whole blocks."""
    shown = [row for row in rows if row["contender"] == "float8" and "mlp" not in row["workload"]]
    columns = {"Workload": "{workload}", "Tokens": "{tokens}", "Speed-up": "{speedup:.2f}x", "Error": "{error:.3f}"}
    return listing(shown, columns)


def perplexity(rows: Sequence[Row]) -> Table:
    """A line per recipe, with two columns per model. The bytes are those of the first model."""
    found = {(row["contender"], row["model"]): row for row in rows}
    contenders, names = (list(dict.fromkeys(key[part] for key in found)) for part in (0, 1))
    counts = sorted({tokens for row in rows for tokens in row.get("speedups", ())})
    header = ["Recipe", "Bytes per weight", *(f"Speed-up, {tokens} token{'s' * (tokens > 1)}" for tokens in counts)]
    header += [text for name in names for text in (f"{name.rpartition('/')[2]} perplexity", "KL")]
    body = []
    for contender in contenders:
        group = [found.get((contender, name), {}) for name in names]
        cells = [cell(row, template) for row in group for template in ("{perplexity:.2f}", "{kl:.4f}")]
        speedups = [cell({"x": group[0].get("speedups", {}).get(tokens)}, "{x:.2f}x") for tokens in counts]
        body.append([contender, cell(group[0], "{bytes_per_weight:.3f}"), *speedups, *cells])
    return Table(header, body)


def kernels(rows: Sequence[Row]) -> Table:
    columns = {
        "Kernel": "{kernel}",
        "Shape": "{shape}",
        "µs": "{us:.1f}",
        "GB/s": "{gbps:.0f}",
        "Copy GB/s": "{copy_gbps:.0f}",
        "Share of copy": "{share_of_copy:.0%}",
    }
    return listing(rows, columns, labels=2)


def matmuls(rows: Sequence[Row]) -> Table:
    return listing(rows, {"Case": "{case}", "Shape": "{shape}", "µs": "{us:.1f}", "TFLOP/s": "{tflops:.0f}"}, labels=2)


def profile(rows: Sequence[Row]) -> Table:
    columns = {
        "Kernel": "{name:.110}",
        "Category": "{category}",
        "Calls per step": "{calls:g}",
        "µs per call": "{us:.1f}",
        "ms per step": "{ms:.3f}",
    }
    return listing(rows, columns, labels=2)
