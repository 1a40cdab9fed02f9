"""Drives the server with E2B's Python SDKs. Both of their URLs must be on loopback."""

import asyncio
import base64
import json
import os
import pathlib
import tempfile
import time
import unittest
import urllib.request

import e2b
import e2b_code_interpreter

assert os.environ["E2B_API_URL"].startswith("http://127.0.0.1:")
assert os.environ["E2B_SANDBOX_URL"] == os.environ["E2B_API_URL"]


def until(done):
    while not done():
        time.sleep(0.02)


class Suite(unittest.TestCase):
    def start(self, **options):
        sb = e2b.Sandbox.create(**options)
        self.addCleanup(sb.kill)
        return sb

    def test_templates(self):
        with tempfile.TemporaryDirectory() as context:
            pathlib.Path(context, "index.html").write_text("built")
            template = (
                e2b.Template(file_context_path=context)
                .from_template("layered")
                .copy("index.html", "site/")
                .set_envs({"WHERE": "site"})
                .run_cmd("echo ' once' >>$WHERE/index.html")
                .set_start_cmd("httpd -f -p 8080 -h $WHERE", e2b.wait_for_port(8080))
            )
            info = e2b.Template.build(template, "site:v1")
        e2b.Template.assign_tags("site:v1", "default")
        self.assertEqual([tag.tag for tag in e2b.Template.get_tags("site")], ["default", "v1"])
        self.assertEqual(e2b.Template.get_info("site").template_id, info.template_id)
        self.assertEqual([t.names for t in e2b.Template.list().next_items()], [["site"]])
        self.assertEqual([b.build_id for b in e2b.Template.list_builds("site", tags=["v1"]).next_items()], [info.build_id])
        sb = self.start(template="site")
        self.assertEqual(sb.commands.run("wget -qO- http://127.0.0.1:8080").stdout, "built once\n")
        self.assertTrue(e2b.Template.delete("site"))
        self.assertFalse(e2b.Template.exists("site"))

    def test_commands_and_terminals(self):
        sb = self.start(envs={"A": "one"})
        self.assertEqual(sb.commands.run("echo $A $PWD").stdout, "one /home/user\n")
        with self.assertRaises(e2b.CommandExitException) as caught:
            sb.commands.run("exit 3")
        self.assertEqual(caught.exception.exit_code, 3)
        with self.assertRaises(e2b.TimeoutException):
            sb.commands.run("sleep 600", timeout=0.3)

        cat = sb.commands.run("cat", background=True, stdin=True)
        self.assertIn(cat.pid, [p.pid for p in sb.commands.list()])
        sb.commands.send_stdin(cat.pid, "é")
        sb.commands.close_stdin(cat.pid)
        self.assertEqual(cat.wait().stdout, "é")

        terminal, screen = sb.pty.create(e2b.PtySize(rows=33, cols=101)), []
        sb.pty.send_stdin(terminal.pid, b"stty size; exit\n")
        terminal.wait(on_pty=screen.append)
        self.assertIn(b"33 101", b"".join(screen))

        sleeper = sb.commands.run("sleep 600", background=True)
        sb.kill()
        with self.assertRaisesRegex(e2b.SandboxException, "killed"):
            sleeper.wait()

    def test_files(self):
        sb = self.start()
        watch = sb.files.watch_dir("/home/user")
        sb.files.write("/home/user/data", b"old", user="root")
        self.assertIn(e2b.FilesystemEventType.WRITE, [e.type for e in watch.get_new_events()])
        sb.files.write("data", b"\x00\xff")
        self.assertEqual(sb.files.get_info("data").owner, "user")
        with urllib.request.urlopen(urllib.request.Request(sb.download_url("data"), headers={"Range": "bytes=1-"})) as part:
            self.assertEqual((part.status, part.read()), (206, b"\xff"))
        sb.files.write_files([{"path": "d/one", "data": "1"}, {"path": "d/e/two", "data": ""}])
        watch.stop()
        self.assertEqual(sb.files.read("data", format="bytes"), b"\x00\xff")
        self.assertEqual([e.name for e in sb.files.list("d", depth=2)], ["e", "two", "one"])
        self.assertEqual(sb.files.get_info("d").type, e2b.FileType.DIR)
        with urllib.request.urlopen(sb.download_url("d/one")) as response:
            self.assertEqual(response.read(), b"1")
        sb.files.remove("d")
        with self.assertRaises(e2b.NotFoundException):
            sb.files.read("d/one")

    def test_path_network_and_logs(self):
        sb = self.start(envs={"PATH": "/opt/venv/bin:/usr/bin:/bin"}, allow_internet_access=True)
        self.assertIn("/opt/venv/bin:/usr/bin:/bin:", sb.commands.run("echo $PATH:").stdout)
        self.assertFalse(sb.get_info().allow_internet_access)
        sb.pause()
        url = f"{os.environ['E2B_API_URL']}/v2/sandboxes/{sb.sandbox_id}/logs?direction=backward&limit=3"
        with urllib.request.urlopen(urllib.request.Request(url, headers={"X-API-Key": os.environ["E2B_API_KEY"]})) as answer:
            self.assertEqual([entry["message"] for entry in json.load(answer)["logs"]],
                             ["the sandbox stopped", "a command exited with status 0", "command: /bin/bash -l -c echo $PATH:"])

    def test_lifecycle(self):
        sb = self.start(metadata={"suite": "python"}, timeout=600)
        sleeper = sb.commands.run("sleep 600", background=True)
        sleeper.disconnect()
        sb.pause()
        listed = e2b.Sandbox.list(query=e2b.SandboxQuery(metadata={"suite": "python"})).next_items()
        self.assertEqual([(info.sandbox_id, info.state) for info in listed], [(sb.sandbox_id, e2b.SandboxState.PAUSED)])
        sb = e2b.Sandbox.connect(sb.sandbox_id)
        sb.set_timeout(900)
        self.assertEqual(sb.get_info().metadata, {"suite": "python"})
        self.assertGreater(sb.get_metrics()[0].mem_total, 0)
        (fork,) = sb.fork()
        self.addCleanup(fork.kill)
        self.assertTrue(fork.commands.kill(sleeper.pid))
        snapshot = sb.create_snapshot()
        self.assertEqual([s.snapshot_id for s in sb.list_snapshots().next_items()], [snapshot.snapshot_id])
        self.assertTrue(e2b.Sandbox.delete_snapshot(snapshot.snapshot_id))

    def test_losses(self) -> None:
        sb = self.start(metadata={"suite": "losses"})
        sb.commands.run("echo kept > file; mkdir -p $(printf d/%.0s $(seq 300))")
        sb.pause(keep_memory=False)
        sb = e2b.Sandbox.connect(sb.sandbox_id)
        self.assertIn("left out", sb.get_info().metadata["sandbox.losses"])
        first, second = sb.commands.run("cat file"), sb.commands.run("cat file")
        self.assertRegex(first.stderr, "^sandbox: .* left out")
        self.assertEqual([first.stdout, second.stdout, second.stderr], ["kept\n", "kept\n", ""])

    def test_asynchronously(self):
        async def use():
            async with await e2b_code_interpreter.AsyncSandbox.create() as sb:
                seen = asyncio.Event()
                await sb.files.watch_dir("/tmp", lambda _: seen.set())
                context = await sb.create_code_context(cwd="/tmp")
                cell = await sb.run_code("import os; open('f', 'w').close(); os.environ['B']",
                                         context=context, envs={"B": "b"})
                await seen.wait()
                return cell.text

        self.assertEqual(asyncio.run(use()), "b")


class Analysis(unittest.TestCase):
    """The server is restarted between these two."""

    def test_before(self):
        sb = e2b_code_interpreter.Sandbox.create(metadata={"suite": "analysis"})
        sb.files.write("sales.csv", "region,amount\nnorth,10\nsouth,5\nnorth,7\n")
        self.assertIsNone(sb.run_code("import pandas as pd; sales = pd.read_csv('sales.csv')").error)
        table = sb.run_code("totals = sales.groupby('region').sum(); totals").results[0]
        self.assertEqual(table.data, {"region": ["north", "south"], "amount": [17, 5]})
        plot = sb.run_code("import matplotlib.pyplot as plt; totals.plot.bar(); plt.show()").results[0]
        self.assertTrue(base64.b64decode(plot.png).startswith(b"\x89PNG"))
        self.assertEqual([(bar.label, bar.value) for bar in plot.chart.elements], [("north", 17), ("south", 5)])
        self.assertEqual([c.language for c in sb.list_code_contexts()], ["python", "javascript"])
        run = sb.run_code("print('a', 1); print('b', end=''); 'text'")
        self.assertEqual((run.logs.stdout, run.text), (["a 1\n", "b"], "text"))
        with self.assertRaises(e2b.TimeoutException):
            sb.run_code("turns = 0\nwhile True: turns += 1", timeout=1)
        self.assertEqual(sb.run_code("turns > 0").text, "True")
        sb.pause()
        e2b.Sandbox.create(metadata={"suite": "left running"}).commands.run("sleep 3600", background=True, timeout=0)

    def test_after(self):
        def find(name):
            (info,) = e2b.Sandbox.list(query=e2b.SandboxQuery(metadata={"suite": name})).next_items()
            self.assertEqual(info.state, e2b.SandboxState.PAUSED)
            sb = e2b_code_interpreter.Sandbox.connect(info.sandbox_id)
            self.addCleanup(sb.kill)
            return sb

        self.assertEqual(find("analysis").run_code("int(totals.amount.sum()), turns > 0").text, "(22, True)")
        self.assertEqual([p.args[-1] for p in find("left running").commands.list()], ["sleep 3600"])


class Restarts(unittest.TestCase):
    """The server is terminated, killed and interrupted between these."""

    def find(self):
        (info,) = e2b.Sandbox.list(query=e2b.SandboxQuery(metadata={"suite": "restarts"})).next_items()
        return info

    def test_begin(self):
        sb = e2b.Sandbox.create(metadata={"suite": "restarts"}, timeout=3600, network={"allow_public_traffic": True})
        sb.commands.run("echo served >index.html; python3 -m http.server 3000", background=True, timeout=0)
        sb.commands.run('while read line; do echo "$line"; done', background=True, timeout=0, stdin=True)

    def test_go_on(self):
        info = self.find()
        self.assertEqual(info.state, e2b.SandboxState.RUNNING)
        sb = e2b.Sandbox.connect(info.sandbox_id)
        (echo,) = [p for p in sb.commands.list() if "while read" in p.args[-1]]
        handle = sb.commands.connect(echo.pid)
        word = f"round-{time.time_ns()}"
        sb.commands.send_stdin(echo.pid, word + "\n")
        next(out for out, _, _ in handle if out and word in out)
        handle.disconnect()
        self.test_wake()

    def test_wake(self):
        host = f"3000-{self.find().sandbox_id}.localhost"
        request = urllib.request.Request(os.environ["E2B_API_URL"], headers={"Host": host})
        with urllib.request.urlopen(request) as response:
            self.assertEqual(response.read(), b"served\n")

    def test_end(self):
        self.assertTrue(e2b.Sandbox.kill(self.find().sandbox_id))


unittest.main()
