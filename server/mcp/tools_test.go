package mcp_test

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/server/mcp"
)

const maxOutput = 2000

// assertAccountedFor checks that each of so many x's is either shown or counted.
func assertAccountedFor(t *testing.T, total int, text string) {
	t.Helper()
	cut := regexp.MustCompile(`(x+)\n\[\.\.\. (\d+) bytes left out \.\.\.\]\n(x+)`).FindStringSubmatch(text)
	require.NotNil(t, cut, text)
	missing, err := strconv.Atoi(cut[2])
	require.NoError(t, err)
	assert.Equal(t, total, len(cut[1])+missing+len(cut[3]))
	assert.Less(t, len(text), maxOutput+400)
}

func TestTools(t *testing.T) {
	t.Parallel()
	cfg, denials := exampletest.Config(t), new(mcp.Denials)
	cfg.Egress.OnEvent = denials.Record
	cfg.Decide = func(_ context.Context, _ sandbox.Listing, action audit.Action) error {
		if strings.Contains(action.String(), "forbidden") {
			return errors.New("not that")
		}
		return nil
	}
	sb := create(t, cfg, sandbox.Spec{User: "user", Dir: "/home/user",
		Egress: egress.Policy{Allow: []string{"allowed.test"}}})
	server := mcp.New(sb, mcp.Options{MaxOutput: maxOutput, Denials: denials})
	m := connect(t.Context(), t, server)

	t.Run("commands", func(t *testing.T) {
		assert.Equal(t, "/tmp\ninput\uFFFD\n[stderr]\nwarning\nExit status 0.",
			m.ok(t, "run_command", args{"command": `pwd; cat; printf '\xff'; echo warning >&2`, "dir": "/tmp",
				"stdin": "input"}))
		assert.Equal(t, "Exit status 3.", m.fails(t, "run_command", args{"command": "exit 3"}))
		assert.Equal(t, "The command was killed by SIGTERM.", m.fails(t, "run_command", args{"command": "kill $$"}))
		assert.Contains(t, m.fails(t, "run_command", args{"command": "sleep 1000", "timeout_seconds": 0.05}),
			"killed after 50ms. Give a larger timeout_seconds")
		const flood = "head -c 100000 /dev/zero | tr '\\0' x"
		assertAccountedFor(t, 100_000, m.shell(t, flood))
		both := m.shell(t, flood+"; echo why >&2")
		assertAccountedFor(t, 100_000, both)
		assert.Contains(t, both, "[stderr]\nwhy\nExit status 0.")
	})

	t.Run("code", func(t *testing.T) {
		assert.Equal(t, "The cell ran, and showed nothing.", m.ok(t, "run_code", args{"code": "kept = 42"}))
		assert.Equal(t, "printed\n[displayed]\n1\n[value]\n42\n",
			m.ok(t, "run_code", args{"code": "print('printed'); display(1); kept"}))
		assert.Equal(t, "[value]\n3", m.ok(t, "run_code", args{"code": "await 3", "language": "JavaScript"}))
		loud := m.fails(t, "run_code", args{"code": "print('x' * 3_000_000, end='')\n1 / 0"})
		assertAccountedFor(t, 3_000_000, loud)
		assert.Regexp(t, `(?s)\[error\]\nTraceback.*1 / 0.*ZeroDivisionError`, loud)
		assert.Contains(t, m.fails(t, "run_code", args{"code": "while True: pass", "timeout_seconds": 1}),
			"interrupted after 1s, and the variables are kept")
		assert.Contains(t, m.ok(t, "run_code", args{"code": "kept"}), "42")
		assert.Contains(t, m.fails(t, "run_code", args{"code": "kept", "restart": true}), "NameError")
		assert.Regexp(t, `variables are lost.*\nRun your imports`,
			m.fails(t, "run_code", args{"code": "import os; os._exit(1)"}))
	})

	t.Run("images", func(t *testing.T) {
		text, images := m.call(t, "run_code", args{"code": `class Picture(bytes):
    def _repr_png_(self): return bytes(self)
    def __repr__(self): return "picture"
png = b"\x89PNG\r\n\x1a\n"
open("a.png", "wb").write(png)
display(Picture(b"not one"), Picture(png + bytes(3 << 20)), *[Picture(png)] * 9)`}, false)
		assert.Contains(t, text, "Images left out: 3.")
		require.Len(t, images, 8)
		_, read := m.call(t, "read_file", args{"path": "a.png"}, false)
		assert.Equal(t, images[:1], read)
		assert.Equal(t, "image/png", images[0].(*sdk.ImageContent).MIMEType)
	})

	t.Run("a denial names its host", func(t *testing.T) {
		assert.Regexp(t, `egress to one\.test:443 denied.*\n.*ask the user`,
			m.fails(t, "run_command", args{"command": "curl -sf https://one.test"}))
		many := m.ok(t, "run_command", args{"command": "for n in $(seq 12); do curl -sf https://n$n.test; done; true"})
		assert.Contains(t, many, "n10.test:443 denied")
		assert.Contains(t, many, "At least 2 more")
		assert.NotContains(t, many, "one.test")
	})

	t.Run("reading", func(t *testing.T) {
		m.shell(t, "seq 1000 >lines; : >empty; (head -c 5000 /dev/zero | tr '\\0' x; printf '\nlast') >wide; mkfifo pipe")
		assert.Equal(t, "2\n3\n[Lines 2 to 3 are shown, and 3887 bytes follow. Go on with first_line 4.]",
			m.ok(t, "read_file", args{"path": "lines", "first_line": 2, "lines": 2}))
		assert.Regexp(t, `^1\n(?s:.*)\n527\n\[Lines 1 to 527 are shown, and 1893 bytes follow`,
			m.ok(t, "read_file", args{"path": "lines"}))
		assert.Equal(t, "1000\n", m.ok(t, "read_file", args{"path": "/home/user/lines", "first_line": 1000, "lines": 1}))
		assert.Contains(t, m.ok(t, "read_file", args{"path": "wide"}),
			"x\n[Line 1 is cut after 2000 bytes, and 3005 of the file's bytes follow")
		assert.Equal(t, "last", m.ok(t, "read_file", args{"path": "wide", "first_line": 2}))
		assert.Equal(t, "The file is empty.", m.ok(t, "read_file", args{"path": "empty"}))
	})

	t.Run("writing and editing", func(t *testing.T) {
		assert.Equal(t, "Wrote 12 bytes.", m.ok(t, "write_file", args{"path": "new/dos", "content": "a\r\nb\r\nb\r\nc\r\n"}))
		m.shell(t, "chmod 700 new/dos; ln -s new/dos link")
		assert.Contains(t, m.fails(t, "edit_file", args{"path": "new/dos", "old_text": "b", "new_text": "B"}),
			"occurs 2 times")
		assert.Equal(t, "Replaced it at line 3.",
			m.ok(t, "edit_file", args{"path": "new/dos", "old_text": "b\nc", "new_text": "b\nd"}))
		assert.Equal(t, "Replaced it 2 times, from line 2.",
			m.ok(t, "edit_file", args{"path": "link", "old_text": "b", "new_text": "", "replace_all": true}))
		assert.Equal(t, "700\na\r\n\r\n\r\nd\r\nExit status 0.", m.shell(t, "stat -c %a new/dos; cat new/dos"))

		m.ok(t, "write_file", args{"path": "shared", "content": "01234567"})
		var edits sync.WaitGroup
		for n := range 8 {
			edits.Go(func() { m.ok(t, "edit_file", args{"path": "shared", "old_text": fmt.Sprint(n), "new_text": "."}) })
		}
		edits.Wait()
		assert.Equal(t, "........", m.ok(t, "read_file", args{"path": "shared"}), "no edit undoes another")
	})

	t.Run("listing", func(t *testing.T) {
		m.shell(t,
			"mkdir -p tree/{.git/objects,a/b/c,locked} many; cd tree; echo hi >a/f; ln -s a l; : >$'odd\\nname'; chmod 0 "+
				"locked; cd ../many; touch {1000..1499}")
		assert.Equal(t, `"odd\nname" (0 bytes)`+"\n.git/\na/\na/b/\na/f (3 bytes)\nl -> a\nlocked/\nlocked/ cannot be read",
			m.ok(t, "list_files", args{"path": "tree", "depth": 2}))
		assert.Contains(t, m.ok(t, "list_files", nil), "\ntree/\n")
		assert.Contains(t, m.ok(t, "list_files", args{"path": "many"}), "1132 (0 bytes)\n[367 more entries are left out")
		assert.Equal(t, "The directory is empty.", m.ok(t, "list_files", args{"path": "tree/l/b/c"}))
	})

	t.Run("errors say what to do", func(t *testing.T) {
		for _, c := range []struct {
			tool string
			in   args
			want string
		}{
			{"run_command", args{"command": "true", "timeout_seconds": 601}, "to 600"},
			{"run_command", args{"command": "true", "allow": "one.test"}, "allow"},
			{"run_command", args{"command": "true", "dir": "missing"}, "Use list_files"},
			{"run_command", args{"command": strings.Repeat(" ", 200_000)}, "write_file"},
			{"run_command", args{"command": "echo forbidden"}, "policy does not allow"},
			{"run_code", args{"code": "'forbidden'"}, "policy does not allow"},
			{"run_code", args{"code": "1", "language": "c++"}, "give a name such as python"},
			{"read_file", args{"path": t.TempDir()}, "Use list_files"},
			{"read_file", args{"path": "/etc"}, "is a directory"},
			{"read_file", args{"path": "/bin/ls"}, "not UTF-8 text"},
			{"read_file", args{"path": "/dev/zero"}, "/dev/zero"},
			{"read_file", args{"path": "/etc/passwd", "first_line": 1000}, "ends before line 1000"},
			{"write_file", args{"path": "/etc/passwd", "content": ""}, "may not do that"},
			{"edit_file", args{"path": "/etc/passwd", "old_text": "absent", "new_text": ""}, "not in the file"},
			{"edit_file", args{"path": "/etc/passwd", "old_text": "", "new_text": ""}, "write_file"},
			{"edit_file", args{"path": "/etc/passwd", "old_text": ":", "new_text": strings.Repeat("x", 100_000),
				"replace_all": true}, "more than 8 MiB"},
			{"list_files", args{"depth": 9}, "from 1 to 8"},
			{"rollback", args{"snapshot": "snapshot-1"}, "no snapshot yet"},
			{"show_patch", nil, "no workspace"},
		} {
			assert.Contains(t, m.fails(t, c.tool, c.in), c.want)
		}
	})

	t.Run("stopping ends the calls", func(t *testing.T) {
		serving, stop := context.WithCancel(t.Context())
		other := connect(serving, t, server)
		//nolint:errcheck // the server goes away
		go other.CallTool(t.Context(),
			&sdk.CallToolParams{Name: "run_command", Arguments: args{"command": "exec sleep 1000", "timeout_seconds": 600}})
		m.shell(t, "until pgrep -x sleep; do :; done")
		stop()
		<-other.served
		m.shell(t, "! pgrep -x sleep")
	})

	require.NoError(t, sb.Close())
	assert.Contains(t, m.fails(t, "list_files", nil), "Ask the user to restart")
}

func TestAnImageWithOnlyAShell(t *testing.T) {
	t.Parallel()
	sb := create(t, exampletest.Config(t), sandbox.Spec{Image: exampletest.Image(t)})
	m := connect(t.Context(), t, mcp.New(sb, mcp.Options{}))
	assert.Equal(t, "sh\nExit status 0.", m.shell(t, "echo $0"))
	assert.Regexp(t, `(?s)python3.*does not have that program`, m.fails(t, "run_code", args{"code": "1"}))

	for n := range 32 {
		require.Contains(t, m.ok(t, "snapshot", args{"files_only": true}), fmt.Sprint("snapshot-", n+1))
	}
	assert.Contains(t, m.fails(t, "snapshot", nil), "32 snapshots, which is the most")
}
