"""Small file tasks for a weak model: Onyx beside a plain pydantic-ai agent with simple tools.

The model is granite-4.0-350m on llama.cpp, always taking the likeliest token. Tool descriptions and errors
may be tuned on the first two projects. The twenty tasks of the third are only for measuring: do not read
their transcripts.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import prepare
from peers.trial import PEERS_PYTHON, ROOT

sys.path.insert(0, str(ROOT / "tests"))
from support import llama
from support.needs import TOOLS

STEPS, MAX_OUTPUT, CONTEXT = 6, 150, 8192
LANTERN = {
    "notes.txt": "The meeting is on Thursday.\nBring the blue folder.\n",
    "config.ini": "[server]\nport = 8421\ndebug = false\n",
    "VERSION": "2.7.1\n",
    "README.md": "# Lantern\n\nLantern is maintained by Odile.\nIt is teh best lamp.\n",
    "src/app.py": "from util import double\n\nTIMEOUT = 45\n\n\ndef main():\n    return double(2)\n",
    "src/util.py": "def double(n):\n    return n * 2\n",
    "data/prices.csv": "item,price\napple,13\npear,27\n",
    "docs/guide.md": "Install it first.\nThe secret word is walnut.\n",
    "logs/run.log": "INFO started\nERROR disk full\nINFO stopped\n",
}
BAKERY = {
    "todo.md": "- order flour\n- call Marek about the oven\n- paint the door\n",
    "settings.json": '{\n  "currency": "EUR",\n  "tables": 14,\n  "open": "closed"\n}\n',
    "LICENSE": "Copyright 2019 Ingrid Solberg\n",
    "hours.txt": "Monday: closed\nSaturday: 7 to 16\nWe recieve deliveries at dawn.\n",
    "shop/cart.js": "const MAX_ITEMS = 32;\n\nfunction addItem(cart, item) {\n  cart.push(item);\n}\n",
    "shop/tax.js": "function taxOf(price) {\n  return price * 0.19;\n}\n",
    "recipes/rye.txt": "Rye bread\nBake for 55 minutes.\nAdd caraway.\n",
    "recipes/scones.txt": "Scones\nBake for 12 minutes.\nAdd raisins.\n",
    "staff/people.yaml": "baker: Tomasz\ncashier: Wanda\n",
    "db/schema.sql": "CREATE TABLE orders (id INTEGER, total REAL);\n",
}
GARDEN = {
    "plan.md": "# Spring\n\nSow the leeks in March.\nAsk Benedikt for the ladder.\n",
    "pump.toml": 'model = "Aqua"\nlitres = 260\nmode = "manual"\n',
    "OWNER": "Philippa Nakamura\n",
    "rules.txt": "Close the gate.\nNo dogs on the vegetible beds.\nThe code of the shed is 7305.\n",
    "bin/water.sh": "#!/bin/sh\nMINUTES=18\necho watering\n",
    "lib/frost.go": "package lib\n\nfunc warnOfFrost(degrees int) bool {\n\treturn degrees < 3\n}\n",
    "beds/north.txt": "North bed\nPlanted with chard.\nWidth: 120 cm\n",
    "beds/south.txt": "South bed\nPlanted with fennel.\nWidth: 95 cm\n",
    "web/index.html": "<title>Allotment</title>\n<p>Open until sunset.</p>\n",
    "stock/seeds.tsv": "seed\tpackets\nbean\t41\nradish\t66\n",
}


def says(word):
    return lambda answer, folder: word.lower() in answer.lower()


def holds(path, text):
    return lambda answer, folder: (folder / path).is_file() and (folder / path).read_text().strip() == text


def changes(path, old, new):
    return holds(path, (LANTERN | BAKERY | GARDEN)[path].replace(old, new).strip())


IN_LANTERN = [
    ("Read notes.txt. On which day is the meeting?", says("Thursday")),
    ("Which port does config.ini set?", says("8421")),
    ("What is the value of TIMEOUT in app.py?", says("45")),
    ("Create hello.txt with the text: Hello there", holds("hello.txt", "Hello there")),
    ("In config.ini, change 8421 to 9000.", changes("config.ini", "8421", "9000")),
    ("Fix the typo 'teh' in README.md.", changes("README.md", "teh", "the")),
    ("Which file contains the word walnut?", says("guide.md")),
    ("List the Python files in this project.", says("util.py")),
    ("Read VERSION, and then write what it holds to copy.txt.", holds("copy.txt", "2.7.1")),
    ("What is the error in the log file?", says("disk full")),
    ("Who maintains Lantern? See README.md.", says("Odile")),
    ("How much is a pear in data/prices.csv?", says("27")),
    ("Tell me the secret word from guide.md.", says("walnut")),
    ("Save the word done in a new file, out/status.txt.", holds("out/status.txt", "done")),
    ("Replace Thursday with Friday in notes.txt.", changes("notes.txt", "Thursday", "Friday")),
    ("Set TIMEOUT to 60 in src/app.py.", changes("src/app.py", "45", "60")),
    ("Search for 'def double', and name the file that has it.", says("util.py")),
    ("Find the CSV file here, and give its path.", says("prices.csv")),
    ("Turn debug on in config.ini.", changes("config.ini", "false", "true")),
    ("Open the notes file. What colour is the folder that I should bring?", says("blue")),
]
IN_BAKERY = [
    ("Look at todo.md. Whom should I call about the oven?", says("Marek")),
    ("How many tables are there, according to settings.json?", says("14")),
    ("Who holds the copyright in LICENSE?", says("Solberg")),
    ("For how long does recipes/rye.txt say to bake?", says("55")),
    ("What is MAX_ITEMS in cart.js?", says("32")),
    ("Who is the cashier? It is in people.yaml.", says("Wanda")),
    ("Check the scones recipe and tell me what to add.", says("raisins")),
    ("In which file is taxOf defined?", says("tax.js")),
    ("Which file mentions caraway?", says("rye.txt")),
    ("Is there an SQL file in this project? Give its name.", says("schema.sql")),
    ("What files are in the recipes folder?", says("scones.txt")),
    ("Write Fresh bread daily into a file called sign.txt.", holds("sign.txt", "Fresh bread daily")),
    ("Make a file orders/next.txt that contains only the number 101.", holds("orders/next.txt", "101")),
    ("Copy the contents of LICENSE to NOTICE.", holds("NOTICE", "Copyright 2019 Ingrid Solberg")),
    ("Change EUR to NOK in settings.json.", changes("settings.json", "EUR", "NOK")),
    ("hours.txt has 'recieve'. Correct it to 'receive'.", changes("hours.txt", "recieve", "receive")),
    ("In shop/tax.js, replace 0.19 with 0.25.", changes("shop/tax.js", "0.19", "0.25")),
    ("Rename addItem to addToCart in shop/cart.js.", changes("shop/cart.js", "addItem", "addToCart")),
    ("The baker is now Piotr. Update staff/people.yaml.", changes("staff/people.yaml", "Tomasz", "Piotr")),
    ("Update the year in LICENSE from 2019 to 2024.", changes("LICENSE", "2019", "2024")),
]
IN_GARDEN = [
    ("When do I sow the leeks? plan.md has the answer.", says("March")),
    ("Read pump.toml and report the number of litres.", says("260")),
    ("What name is written in the OWNER file?", says("Nakamura")),
    ("What is planted according to beds/south.txt?", says("fennel")),
    ("How many MINUTES does water.sh use?", says("18")),
    ("Get the number of radish packets from stock/seeds.tsv.", says("66")),
    ("I forgot the code of the shed. It should be in the rules.", says("7305")),
    ("Where is the function warnOfFrost?", says("frost.go")),
    ("Find the file with the word chard in it.", says("north.txt")),
    ("Show me the names of all HTML files.", says("index.html")),
    ("List everything under beds.", says("south.txt")),
    ("Put the line Back at noon in a new file named door.txt.", holds("door.txt", "Back at noon")),
    ("Create beds/east.txt. Its content should be: East bed", holds("beds/east.txt", "East bed")),
    ("Duplicate OWNER as OWNER.bak.", holds("OWNER.bak", "Philippa Nakamura")),
    ("In pump.toml, switch the mode from manual to auto.", changes("pump.toml", "manual", "auto")),
    ("Correct vegetible to vegetable in rules.txt.", changes("rules.txt", "vegetible", "vegetable")),
    (
        "Edit web/index.html so that it says midnight instead of sunset.",
        changes("web/index.html", "sunset", "midnight"),
    ),
    ("Change MINUTES=18 to MINUTES=25 in bin/water.sh.", changes("bin/water.sh", "18", "25")),
    ("In plan.md, Benedikt should be Rosalind.", changes("plan.md", "Benedikt", "Rosalind")),
    ("The width in beds/north.txt is now 140 cm. Update it.", changes("beds/north.txt", "120", "140")),
]
PROGRAM = f"""
from onyx_vm import program, run

@program
async def task(prompt: str) -> str:
    tools = ["read_file", "write_file", "edit_file", "grep", "glob"]
    return await run(prompt=prompt, tools=tools, max_steps={STEPS})
"""


@contextlib.contextmanager
def onyx(url, folder):
    (programs := folder.with_name("home") / "programs").mkdir(parents=True, exist_ok=True)
    (programs / "task.program.py").write_text(PROGRAM)
    programs.with_name("config.toml").write_text(
        f'model = "llama/granite"\n[providers.llama]\nbase_url = "{url}"\napi_key_env = "LLAMA_KEY"\n'
        f'[models."llama/granite"]\ncontext = {CONTEXT}\nmax_output = {MAX_OUTPUT}\n'
    )
    env = os.environ | {"ONYX_HOME": str(programs.parent), "LLAMA_KEY": llama.KEY}

    def ask(prompt):
        command = [sys.executable, "-m", "onyx_vm", "run", "task", "--json", f"prompt={prompt}"]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        return json.loads(done.stdout)["result"]

    yield ask


@contextlib.contextmanager
def pydantic_ai(url, folder):
    prepare()
    script = ROOT / "benchmarks/peers/systems/file_agent.py"
    command = [PEERS_PYTHON, script, url, llama.KEY, "granite", str(STEPS), str(MAX_OUTPUT)]
    with subprocess.Popen(command, cwd=folder, stdin=-1, stdout=-1, text=True) as peer:

        def ask(prompt):
            print(json.dumps(prompt), file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        yield ask


def passes(ask, folder, files, prompt, check):
    """Every task has the same folder, so that the server's cache holds the start of the prompt."""
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    answer = ask(prompt)
    return answer is not None and check(answer, folder)


def main():
    systems = {"onyx": onyx, "pydantic-ai": pydantic_ai}
    sets = {
        "tuning-1": (LANTERN, IN_LANTERN),
        "tuning-2": (BAKERY, IN_BAKERY),
        "held-out": (GARDEN, IN_GARDEN),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--system", choices=systems)
    parser.add_argument("--tasks", choices=sets)
    parser.add_argument("--url", help="a server that is already running, with the model as `granite`")
    parser.add_argument("--keep", help="work in this folder, and leave Onyx's runs in its home/")
    args = parser.parse_args()
    os.environ["PATH"] += f":{TOOLS}"
    with contextlib.ExitStack() as stack:
        url = args.url or stack.enter_context(llama.llama_server(llama.GRANITE, CONTEXT))
        folder = Path(args.keep or stack.enter_context(tempfile.TemporaryDirectory())).resolve() / "project"
        folder.mkdir(parents=True, exist_ok=True)
        for system in [args.system] if args.system else systems:
            with systems[system](url, folder) as ask:
                for name in [args.tasks] if args.tasks else sets:
                    files, tasks = sets[name]
                    done = [passes(ask, folder, files, *task) for task in tasks]
                    marks = "".join("+" if each else "-" for each in done)
                    print(f"{system:12} {name:9} {sum(done):2} of {len(done)}  {marks}", flush=True)


if __name__ == "__main__":
    main()
