//go:build linux

package main

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/internal/testutil/gittest"
)

func (u *user) file(text string) string {
	path := filepath.Join(u.TempDir(), "file")
	require.NoError(u, os.WriteFile(path, []byte(text), 0o644))
	return path
}

const wholeJob = `set -e
python3 -m pip install -q --disable-pip-version-check --root-user-action=ignore -t /tmp/deps -i https://mirror.test/simple -r requirements.txt
curl -sS https://llm.test/v1/messages -H "X-Api-Key: $KEY" -d '{"model": "small"}' |
	python3 -c 'import json, sys; print(json.load(sys.stdin)["content"][0]["text"], end="")' >main.py
curl -s https://elsewhere.test >/dev/null
PYTHONPATH=/tmp/deps python3 -B -m unittest`

func TestOneLineDoesTheWholeJob(t *testing.T) {
	onEachEngine(t, func(u *user, provider string) {
		job, out := exampletest.NewJob(u.T), u.TempDir()
		patch, bundle := filepath.Join(out, "changes.patch"), filepath.Join(out, "audit.jsonl")
		u.env = append(u.env, "KEY="+exampletest.ModelKey)
		toMocks := []string{
			"--route=mirror.test=" + job.Address, "--route=llm.test=" + job.Address,
			"--upstream-ca", u.file(string(job.Authority)),
		}
		got := u.run(slices.Concat([]string{"run", provider}, toMocks, []string{
			"--workspace", job.Checkout, "--allow=GET mirror.test", "--allow=llm.test", "--secret=KEY@llm.test",
			"--max-tokens=1000",
			"--patch", patch, "--audit-bundle", bundle, "sh", "-c", wholeJob,
		})...)
		require.Zero(u, got.status, got.stderr)
		assert.Contains(u, got.stderr, "left out .env")
		job.AssertFixedBy(u.T, patch)

		key, nobody := u.file(u.succeed("audit", "key")), &user{T: u.T, env: []string{"SANDBOX_STATE_DIR=/dev/null"}}
		assert.Regexp(u, `(?s)^verified .*denials +1\ntokens +31 in and 6 out`,
			nobody.succeed("audit", "verify", bundle, "--key", key))
		assert.Contains(u, nobody.succeed("audit", "verify", bundle), "no trusted key was given")
		assert.Regexp(u,
			`(?s)allowed mount +workspace /workspace.*allowed model +POST llm.test:443/v1/messages model small.*`+
				`DENIED +connection elsewhere.test:443.*allowed patch +patch modified main.py`,
			nobody.succeed("audit", "show", bundle))
		assert.Contains(u, nobody.succeed("audit", "show", "--html", bundle), "<td>DENIED<td>connection")

		proposal := nobody.succeed("audit", "allowlist", bundle)
		assert.Contains(u, proposal, "# denied: elsewhere.test:443")
		again := slices.Concat([]string{"run", provider, "-f", u.file(proposal)}, toMocks,
			[]string{"sh", "-c", `curl -sS https://llm.test -H "X-Api-Key: $KEY"`})
		assert.Contains(u, u.succeed(again...), "small-1")

		text, err := os.ReadFile(bundle)
		require.NoError(u, err)
		assert.NotContains(u, string(text), "dummy-")
		got = nobody.pipe(string(bytes.Replace(text, []byte("elsewhere"), []byte("somewhere"), 1)), "audit", "verify", "-")
		assert.Equal(u, 1, got.status)
		assert.Contains(u, got.stderr, "tampered")
	})
}

func TestWorkThatIsNotAppliedIsKept(t *testing.T) {
	u, dir := newUser(t), t.TempDir()
	listing := func() string { return gittest.Shell(t, dir, "ls -A") }
	keptBy := func(got outcome) string {
		found := regexp.MustCompile(`--mount (\S+)`).FindStringSubmatch(got.stderr)
		require.NotNil(u, found, got.stderr)
		assert.Empty(u, listing())
		return "--mount=" + found[1]
	}
	got := u.run("run", "--provider=runc", "--workspace", dir, "--apply", "sh", "-c", "touch half; exit 3")
	assert.Equal(u, 3, got.status)
	got = u.run("run", "--provider=runc", keptBy(got), "--apply", "touch", "/workspace/.envrc")
	assert.Equal(u, 125, got.status)
	assert.Contains(u, got.stderr, "--approve")
	u.succeed("run", "--provider=runc", keptBy(got), "--apply", "--approve=.envrc", "true")
	assert.Equal(u, ".envrc\nhalf\n", listing())

	for complaint, flags := range map[string][]string{
		"need --workspace": {"--apply"}, "need --patch, --commits or --apply": {"--workspace", dir, "--skip=x"},
		"cannot write": {"--workspace", dir, "--patch", filepath.Join(dir, "absent", "p")},
		"no such file": {"--workspace", filepath.Join(dir, "absent")},
	} {
		got := u.run(slices.Concat([]string{"run", "--provider=runc"}, flags, []string{"echo", "ran"})...)
		assert.Equal(u, outcome{125, "", got.stderr}, got)
		assert.Contains(u, got.stderr, complaint)
	}
}

func TestAKilledOwnerIsListedAndItsLogGoesOn(t *testing.T) {
	u := newUser(t)
	owner := u.start("run", "--provider=runc", "--name=n", "--label=team=a", "sh",
		"-c", "echo kept >/file; echo start; sleep 600")
	assert.Regexp(u, `\nn +running +runc .* team=a`, u.succeed("ls", "--label=team=a"))
	assert.NotContains(u, u.succeed("ls", "--label=team=b"), "running")
	assert.Contains(u, u.succeed("audit", "show", "n"), "had not ended")
	head := u.file(u.succeed("audit", "head", "n"))
	require.NoError(u, owner.Process.Kill())
	statusOf(owner)

	got := u.run("run", "--name=n", "cat", "/file")
	assert.Equal(u, outcome{0, "kept\n", "sandbox: the owner of n died; its files are saved as they were at the end\n"},
		got)
	bundle := filepath.Join(t.TempDir(), "bundle")
	u.succeed("audit", "export", "n", bundle)
	assert.Regexp(u, `(?s)crashes +1:.*sleep 600.*gap +crash.*start +resume.*cat /file`,
		u.succeed("audit", "show", "--head", head, bundle))

	logs, _ := filepath.Glob(filepath.Join(u.stateDir, "audit", "*", "*.jsonl"))
	require.Len(u, logs, 1)
	require.NoError(u, os.Chtimes(logs[0], time.Time{}, time.Now().AddDate(-1, 0, 0)))
	assert.Contains(u, u.succeed("gc"), " 0 logs expired", "a paused sandbox keeps its log")
	require.NoError(u, os.WriteFile(logs[0], []byte("damaged\n"), 0o600))
	assert.Equal(u, "kept", u.succeed("run", "--name=n", "cat", "/file"))
	assert.Regexp(u, `gap +lost`, u.succeed("audit", "show", "n"))
	require.NoError(u, os.Chtimes(logs[0], time.Time{}, time.Now().AddDate(-1, 0, 0)))
	assert.Contains(u, u.succeed("gc"), " 1 logs expired")
}

func TestEditsPassBothWaysTurnAfterTurn(t *testing.T) {
	u := newUser(t)
	checkout, notes := checkoutWithNotes(t)
	turn := []string{"run", "--provider=runc", "--name=loop", "--workspace", checkout}
	u.succeed(append(turn, "--apply", "sh", "-c", "echo second >>notes")...)
	require.NoError(t, os.WriteFile(filepath.Join(checkout, "new"), []byte("third\n"), 0o644))
	u.succeed(append(turn, "--apply", "sh", "-c", "cat new >>notes")...)
	assert.Equal(t, "first\nsecond\nthird\n", notes())

	u.succeed(append(turn, "sh", "-c", "echo mine >new")...)
	require.NoError(t, os.WriteFile(filepath.Join(checkout, "new"), []byte("theirs\n"), 0o644))
	got := u.run(append(turn, "cat", "new")...)
	assert.Equal(t, "mine\n", got.stdout)
	assert.Contains(t, got.stderr, "conflict: new has changed")
	assert.Contains(t, u.run("run", "--name=loop", "--workspace", t.TempDir(), "true").stderr, "has a copy of "+checkout)
}

func TestAnAppliedFileIsNoLongerTheGuestsWork(t *testing.T) {
	u := newUser(t)
	checkout, _ := checkoutWithNotes(t)
	run := []string{"run", "--provider=runc", "--name=n", "--workspace", checkout}
	assert.Contains(t, u.succeed(append(run, "--commits=-", "sh", "-c", "echo second >notes")...), "Subject: [PATCH] Work")
	u.succeed("changes", "n", "--apply")
	assert.Empty(t, u.succeed("changes", "n"))
	require.NoError(t, os.WriteFile(filepath.Join(checkout, "notes"), []byte("third\n"), 0o644))
	assert.Equal(t, "third", u.succeed(append(run, "cat", "notes")...))
}

func TestChangesAreReviewedOneByOneOnATerminal(t *testing.T) {
	u := newUser(t)
	checkout, notes := checkoutWithNotes(t)
	require.NoError(t, os.WriteFile(filepath.Join(checkout, "link"), nil, 0o644))
	u.succeed("run", "--provider=runc", "--name=n", "--workspace", checkout, "sh", "-c",
		`printf 'diff --git \033c\n' >.envrc; touch .env; ln -sf notes link; echo second >notes; printf 'unwanted%03000dend\n' 0 >other`)
	cmd, terminal := u.onTerminal("changes", "n", "--skip=")
	defer terminal.Close()
	_, err := terminal.WriteString("y\nn\nwhat\nyes\nn\n")
	require.NoError(t, err)
	shown, _ := io.ReadAll(terminal) // which ends in an error, when the command does
	assert.Zero(t, statusOf(cmd))
	assert.Regexp(t, `(?s)\.env cannot leave.*Apply \.envrc, which needs approval.*\+notes.*Apply link\?`+
		`.*\x1b\[32m\+second\x1b\[m\r\nApply notes\?.*\+unwanted.*Apply other\?.*2 of 5`, string(shown))
	assert.NotContains(t, string(shown), "\x1bc")
	assert.Contains(t, string(shown), "0end", "no part of a long line is approved unseen")
	assert.Equal(t, "second\n", notes())
	assert.FileExists(t, filepath.Join(checkout, ".envrc"))
	assert.NoFileExists(t, filepath.Join(checkout, "other"))
}
