"""Small log-log plots of predicted against measured, as one SVG."""

from math import ceil, floor, log10
from xml.sax.saxutils import escape

_SIDE, _GAP, _COLUMNS = 150, 44, 4


def scatter_svg(panels: dict[str, list[tuple[float, float]]], unit: str) -> str:
    """One panel for each list of (measured, predicted) pairs."""
    step = _SIDE + _GAP
    width, height = (
        min(len(panels), _COLUMNS) * step + _GAP,
        ceil(len(panels) / _COLUMNS) * step + _GAP + 10,
    )
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="11" text-anchor="middle">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        f'<text x="{width // 2}" y="{height - 8}">Measured, {unit}</text>',
        f'<text transform="translate(12 {height // 2}) rotate(-90)">Predicted, {unit}</text>',
    ]
    for index, (title, points) in enumerate(panels.items()):
        row, column = divmod(index, _COLUMNS)
        lines.append(f'<g transform="translate({_GAP + 10 + column * step} {26 + row * step})">')
        lines += [*_panel(title, points), "</g>"]
    return "\n".join([*lines, "</svg>\n"])


def _panel(title: str, points: list[tuple[float, float]]) -> list[str]:
    low, high = floor(log10(min(map(min, points)))), ceil(log10(max(map(max, points))))

    def along(value: float) -> int:
        return round((log10(value) - low) / (high - low) * _SIDE)

    dots = "".join(f"M{along(x)} {_SIDE - along(y)}h0" for x, y in points)
    lines = [
        f'<text x="{_SIDE // 2}" y="-6" font-weight="bold">{escape(title)}</text>',
        f'<path d="M0 {_SIDE}V0H{_SIDE}V{_SIDE}H0L{_SIDE} 0" fill="none" stroke="#999"/>',
        f'<path d="{dots}" stroke="#1f66b3" stroke-width="3" stroke-linecap="round" opacity=".6"/>',
    ]
    for power in range(low, high + 1, 1 if high - low < 4 else 2):
        at, label = along(10.0**power), f"{10.0**power:g}" if power < 3 else f"1e{power}"
        lines.append(f'<text x="{at}" y="{_SIDE + 13}">{label}</text>')
        lines.append(f'<text x="-3" y="{_SIDE - at + 4}" text-anchor="end">{label}</text>')
    return lines
