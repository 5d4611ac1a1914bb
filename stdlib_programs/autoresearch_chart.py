"""The progress of autoresearch as an SVG picture."""

from html import escape

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 800, 400, 80, 780, 40, 360
MAX_MARKS = 100
"""Of each colour, so that the picture is no larger after 500 experiments than after 200."""


def chart(metric: str, points: list[tuple[int, float | None, bool]]) -> str:
    """Each point is a trial's number, its value and whether it was kept. The first is the baseline."""
    kept = [(number, value) for number, value, keep in points if keep and value is not None]
    others = [(number, value) for number, value, keep in points if not keep and value is not None]
    baseline, best, last = kept[0][1], kept[-1][1], max(points[-1][0], 1)
    # One run that diverged must not flatten all the others, so it is drawn at the edge.
    reach = abs(best - baseline) or abs(baseline) / 10 or 1
    near = [value for _, value in kept + others if abs(value - baseline) <= 1.001 * reach]
    low, high = min(near) - reach / 20, max(near) + reach / 20

    def x(number: int) -> str:
        return f"{LEFT + (RIGHT - LEFT) * number / last:.0f}"

    def y(value: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * min(max((value - low) / (high - low or 1), 0), 1):.0f}"

    def dots(marks: list[tuple[int, float]], colour: str) -> str:
        circles = "".join(f'<circle cx="{x(number)}" cy="{y(value)}" r="4"/>' for number, value in marks)
        return f'<g fill="{colour}">{circles}</g>'

    title = f"{metric}: {baseline:.7g} to {best:.7g}, {len(kept) - 1} of {len(points) - 1} kept"
    kept, others = (marks[::-1][:: len(marks) // MAX_MARKS + 1][::-1] for marks in (kept, others))
    stairs = "".join(f"H{x(number)}V{y(value)}" for number, value in kept)
    labels = "".join(
        f'<text x="{LEFT - 8}" y="{y(value)}" text-anchor="end">{value:.5g}</text>'
        for value in (baseline, best)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" '
        f'font-size="13"><rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>'
        f'<text x="{LEFT}" y="24" font-size="16">{escape(title)}</text>{labels}'
        f'<text x="{LEFT}" y="{BOTTOM + 22}">baseline</text>'
        f'<text x="{RIGHT}" y="{BOTTOM + 22}" text-anchor="end">experiment {last}</text>'
        f'<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" fill="none" stroke="#888"/>{dots(others, "#bbb")}'
        f'<path d="M{LEFT} {y(baseline)}{stairs}H{RIGHT}" fill="none" stroke="#187a45" stroke-width="2"/>'
        f"{dots(kept, '#187a45')}</svg>\n"
    )
