//go:build sandbox_tools && linux

package tools

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/workspace"
)

// A job is a user's work with one tool. Each runs beside a writable bind, /shared, and behind a gateway that opens TLS.
type job struct {
	// start runs once. work runs before a pause and again after it, with ROUND set to 1 or 2, and prints "accepted".
	start, work string
	// needsUsers says that the tool refuses to run as root.
	needsUsers bool
	// meanwhile, if set, is what the host does to /shared, again and again, during work.
	meanwhile func(shared string) error
}

var jobs = map[string]job{
	"apt": {
		start: `$SUDO sh -c 'rm -rf /etc/apt/sources.list.d; echo "deb [trusted=yes] https://mirror.test/apt ./" >/etc/apt/sources.list'`,
		work: `apt="$SUDO apt-get -qq -o APT::Sandbox::User=root"
			$SUDO update-ca-certificates >/tmp/log; grep -q '^0 added, 0 removed' /tmp/log
			$apt update >&2; $apt install -y --reinstall greeting >&2; cat /greeting`,
	},
	"uv": {
		work: `uv venv -q env$ROUND; . env$ROUND/bin/activate
			uv pip install -q --no-cache --default-index https://mirror.test/pip greeting; python -m greeting`,
	},
	"pnpm": {
		start: `echo {} >package.json`,
		work: `rm -rf node_modules; pnpm add --registry https://mirror.test/npm/ --config.update-notifier=false greeting >&2
			git status --porcelain | grep -q pnpm-store && echo the store shows
			node node_modules/greeting`,
	},
	"maven": {
		start: `echo '<project><modelVersion>4.0.0</modelVersion><artifactId>child</artifactId>
			<parent><groupId>test</groupId><artifactId>greeting</artifactId><version>1.0</version></parent>
			<repositories><repository><id>mirror</id><url>https://mirror.test/maven</url></repository></repositories></project>' >pom.xml`,
		work: `java -XX:+PrintFlagsFinal -version 2>&1 | grep -Eq ' MaxHeapSize += 536870912 ' # a quarter of the limit
			env -i mvn -B -q -Dmaven.repo.local=/tmp/local$ROUND validate >&2; grep -o accepted /tmp/local$ROUND/test/greeting/1.0/*.pom`,
	},
	"cargo": {
		start: `mkdir src; echo 'fn main() { println!("{}", greeting::TEXT) }' >src/main.rs
			printf '[package]\nname = "child"\nversion = "1.0.0"\nedition = "2021"\n[dependencies]\ngreeting = { version = "1", registry = "mirror" }\n' >Cargo.toml`,
		work: `export CARGO_HOME=/tmp/cargo$ROUND CARGO_REGISTRIES_MIRROR_INDEX=sparse+https://mirror.test/cargo/
			CARGO_REGISTRIES_MIRROR_TOKEN=unused CARGO_REGISTRY_GLOBAL_CREDENTIAL_PROVIDERS=cargo:token cargo run -q`,
	},
	"git": {
		start: `git lfs install --skip-repo`,
		work: `git clone -q --recurse-submodules https://mirror.test/outer /shared/$ROUND; cd /shared/$ROUND
			cmp large inner/greeting >&2; git status --porcelain; cat large`,
	},
	"postgresql": {
		needsUsers: true,
		start: `PATH=$(echo /usr/lib/postgresql/*/bin):$PATH; initdb -N /tmp/data
			pg_ctl -D /tmp/data -o '-k /tmp -c shared_buffers=96MB' -l /tmp/log -w start
			psql -h /tmp postgres -c 'create table t (n int)'`,
		work: `psql -qAt -h /tmp postgres -c 'insert into t select generate_series(1, 200000)' -c 'set force_parallel_mode = on' \
			-c "select 'accepted' from t having count(*) = 200000 * $ROUND"`,
	},
	"sqlite": {
		// One process keeps the database open, and others come and go. The last to leave would delete the log.
		start: `mkfifo /tmp/in /tmp/out; sqlite3 /tmp/db 'pragma journal_mode = wal' 'create table t (n)'
			sqlite3 /tmp/db <>/tmp/in 1<>/tmp/out 2>&1 &`,
		work: `holder() { echo "$1; select count(*) from t;" >/tmp/in; head -n 1 /tmp/out; }
			sqlite3 /tmp/db 'insert into t values (1)'; holder 'insert into t values (2)' >&2
			sqlite3 /tmp/db 'insert into t values (3)'; holder 'insert into t values (4)' >&2
			sqlite3 /tmp/db "select 'accepted' where (select count(*) from t) = 4 * $ROUND and (select * from pragma_integrity_check) = 'ok'"`,
	},
	"vite": {
		start: `cd /shared; echo '<script type="module" src="/main.js"></script>' >index.html; echo 'import.meta.hot.accept()' >main.js
			vite --host 127.0.0.1 >/tmp/log 2>&1 </dev/null &
			until curl -sf 127.0.0.1:5173/main.js; do sleep 0.2; done`,
		work: `curl -sf 127.0.0.1:5173/main.js >&2; node -e '
			new (require("/opt/node_modules/ws"))("ws://127.0.0.1:5173", "vite-hmr").on("message", (text) => {
				if (JSON.parse(text).type === "update") { console.log("accepted"); process.exit() }
			})'`,
		meanwhile: func(shared string) error {
			return os.WriteFile(filepath.Join(shared, "main.js"), []byte("import.meta.hot.accept() // "+time.Now().String()), 0o644)
		},
	},
	"chromium": {
		start: `chromium --headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-background-networking \
				--disable-component-update --disable-sync --user-data-dir=/tmp/profile --remote-debugging-port=9222 >/tmp/log 2>&1 </dev/null &
			until curl -sf 127.0.0.1:9222/json/version; do sleep 0.2; done`,
		work: `curl -sf -X PUT "127.0.0.1:9222/json/new?https://mirror.test/page.html?$ROUND" >&2
			until curl -sf 127.0.0.1:9222/json | grep -q "title.*accepted?$ROUND"; do sleep 0.2; done; echo accepted`,
	},
	"tmux": {
		start: `tmux new-session -d 'exec bash --norc'; tmux send-keys 'word=accepted' Enter`,
		work: `await() { until tmux capture-pane -p | tee /tmp/log | grep -q "^$1"; do sleep 0.1; done; }
			tmux send-keys "sh -c 'echo asleep-$ROUND; exec sleep 1000'" Enter; await asleep-$ROUND; tmux send-keys C-c
			tmux send-keys 'echo; echo $word-'$ROUND Enter; await accepted-$ROUND; echo accepted`,
	},
}

func TestJobs(t *testing.T) {
	mock := webtest.Start(t, webtest.PackageMirror(t), "mirror.test")
	policy := egress.Policy{Allow: []string{"mirror.test"}, Routes: mock.Routes(), InspectAll: true}
	onEachEngine(t, func(t *testing.T, e engine) {
		for name, j := range jobs {
			if !j.needsUsers || e.caps.Has(provider.Users) {
				t.Run(name, func(t *testing.T) { j.run(t, e, name, policy) })
			}
		}
	})
}

func TestJobsWithoutRoot(t *testing.T) { withoutRoot(t, TestJobs) }

func (j job) run(t *testing.T, e engine, name string, policy egress.Policy) {
	shared := testenv.TempDir(t)
	spec := e.spec
	spec.Name, spec.Persistence, spec.Egress = name, e.caps.Persistence, policy
	spec.Binds = []sandbox.Bind{{Host: shared, Guest: "/shared", Writable: true}}
	spec.Env = map[string]string{"PATH": "/opt/node_modules/.bin:/opt/python/bin:/usr/sbin:/usr/bin", "SUDO": ""}
	if e.caps.Has(provider.Users) {
		spec.User, spec.AllowNewPrivileges, spec.Env["SUDO"] = "user", true, "sudo"
	}
	sb, err := e.Create(t.Context(), spec)
	require.NoError(t, err)
	defer func() { assert.NoError(t, sb.Close()) }()
	_, err = sb.MountWorkspace(t.Context(), testenv.TempDir(t), workspace.Options{})
	require.NoError(t, err)

	script(t, sb, j.start, "0")
	j.doWork(t, sb, shared, "1")
	if spec.Persistence == sandbox.Memory {
		require.NoError(t, sb.Pause(t.Context()))
		resumed, err := e.Resume(t.Context(), name, sandbox.Spec{Egress: policy})
		require.NoError(t, err)
		sb = resumed
		require.Empty(t, sb.Info().Losses)
	}
	j.doWork(t, sb, shared, "2")
}

func (j job) doWork(t *testing.T, sb sandbox.Sandbox, shared, round string) {
	ctx, stop := context.WithCancel(t.Context())
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		for j.meanwhile != nil && ctx.Err() == nil {
			assert.NoError(t, j.meanwhile(shared))
			time.Sleep(500 * time.Millisecond)
		}
	}()
	defer func() { <-stopped }()
	defer stop()
	require.Equal(t, "accepted\n", script(t, sb, j.work, round), "round %s", round)
}

// script runs a shell script in the workspace, and returns its output.
func script(t *testing.T, sb sandbox.Sandbox, text, round string) string {
	result, err := sb.Exec(t.Context(), sandbox.Cmd{
		Args: []string{"sh", "-ec", text}, Dir: "/workspace", Env: map[string]string{"ROUND": round}, Timeout: 2 * time.Minute,
	})
	require.NoError(t, err)
	if result.ExitCode != 0 {
		log, _ := sb.Files().ReadFile(t.Context(), "/tmp/log") // not every job has one
		t.Fatalf("round %s: %+v\n%s%s%s", round, result.Exit, result.Stdout, result.Stderr, log)
	}
	return string(result.Stdout)
}
