"""A translation, with a reviewer who can send it back."""

import asyncio
from pathlib import Path

from pydantic import BaseModel, Field

from onyx_vm import checkpoint, files, program, run


class Review(BaseModel):
    faults: list[str] = Field(description="Wrong, missing or unnatural passages. Empty if it is ready")


async def translate_into(language: str, source: Path, reviews: int) -> list[str]:
    text, translator = await files.read(source), f"translate-{language}"
    prompt = f"Translate this into {language}. Keep its markup, and answer with the translation:\n\n{text}"
    faults: list[str] = []
    for number in range(reviews):
        draft = await run(translator, prompt=prompt, tools=[], follow_up=number > 0)
        await files.write(source.with_stem(f"{source.stem}.{language}"), draft)
        both = f"Review this translation into {language}.\n\nOriginal:\n{text}\n\nTranslation:\n{draft}"
        faults = (await run(f"review-{language}", prompt=both, output=Review, model="deep", tools=[])).faults
        await checkpoint(f"{language}: {len(faults)} faults")
        if not faults:
            break
        prompt = "Mend these, and answer with the whole translation:\n" + "\n".join(faults)
    return faults


@program
async def translate(source: Path, languages: list[str], reviews: int = 3) -> dict[str, list[str]]:
    """Write NAME.LANGUAGE.md beside NAME.md. Returns the faults that the last review of each still found."""
    left = await asyncio.gather(*(translate_into(language, source, reviews) for language in languages))
    return dict(zip(languages, left, strict=True))
