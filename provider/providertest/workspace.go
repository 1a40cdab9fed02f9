package providertest

import (
	"bytes"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/workspace"
)

var workspaceCases = keeping(provider.Filesystem,
	needing("LinksAreCopiedAsLinks", workspaceLinks),
	needing("ALinkDoesNotLeadOut", workspaceConfines),
	needing("EveryKindOfChangeComesBack", workspaceChanges),
	needing("NothingIsLittered", workspaceLitter),
	needing("ItOutlivesItsSandbox", workspaceLasts),
	needing("ASecretStaysIn", workspaceSecret, provider.Egress),
	needing("ASecretBesideTheChangesIsNoObstacle", secretBesideChanges),
	needing("ItIsKeptAtEachEndButClose", workspaceAtEachEnd),
	needing("ItOutlivesItsEngine", workspaceOutlivesEngine, provider.Subprocesses),
	needing("TheSnapshotsOfChangesAreBounded", changesAreBounded),
	needing("GitWorksInside", gitInside, provider.OCIImages),
)

// git runs on the host, with none of this machine's configuration.
func (e *env) git(dir string, args ...string) string {
	e.Helper()
	cmd := exec.CommandContext(e.ctx, testenv.Tool(e, "git"), slices.Concat(author, args)...)
	cmd.Dir, cmd.Env = dir, []string{"HOME=" + e.TempDir(), "GIT_CONFIG_NOSYSTEM=1", "PATH=" + os.Getenv("PATH")}
	output, err := cmd.CombinedOutput()
	require.NoError(e, err, "git %q: %s", args, output)
	return string(output)
}

var author = []string{"-c", "user.name=test", "-c", "user.email=test@example.test"}

// checkout makes a clean repository. A text that starts with "-> " is a link's target.
func (e *env) checkout(files map[string]string) string {
	dir := filepath.Join(e.TempDir(), "root")
	for name, text := range files {
		name = filepath.Join(dir, name)
		require.NoError(e, os.MkdirAll(filepath.Dir(name), 0o755))
		if target, isLink := strings.CutPrefix(text, "-> "); isLink {
			require.NoError(e, os.Symlink(target, name))
		} else {
			require.NoError(e, os.WriteFile(name, []byte(text), 0o644))
		}
	}
	e.git(dir, "init", "-q")
	e.git(dir, "add", "-A")
	e.git(dir, "commit", "-qm", "first")
	return dir
}

// contentsOf describes a host tree as checkout takes one. A program's text starts with "+x ".
func (e *env) contentsOf(dir string, withGit bool) map[string]string {
	all := map[string]string{}
	require.NoError(e, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || !withGit && strings.HasPrefix(name, ".git/") {
			return err
		}
		if target, err := os.Readlink(filepath.Join(dir, name)); err == nil {
			all[name] = "-> " + target
			return nil
		}
		info, err := entry.Info()
		if all[name] = readText(e, filepath.Join(dir, name)); err == nil && info.Mode()&0o100 != 0 {
			all[name] = "+x " + all[name]
		}
		return err
	}))
	return all
}

func (e *env) inWorkspace(dir string, spec sandbox.Spec) box {
	e.Helper()
	spec.Dir = sandbox.WorkspaceDir
	b := e.create(spec)
	_, err := b.MountWorkspace(e.ctx, dir, workspace.Options{})
	require.NoError(e, err)
	return b
}

func (b box) changes() *workspace.Changes {
	b.Helper()
	changes, err := b.Changes(b.ctx)
	require.NoError(b, err)
	return changes
}

func (b box) patch(review workspace.Review) string {
	b.Helper()
	var patch bytes.Buffer
	require.NoError(b, b.changes().WritePatch(b.ctx, &patch, review))
	return patch.String()
}

var oddLinks = map[string]string{"dir/file": "text", "to-dir": "-> dir", "dangling": "-> nowhere", "self": "-> self"}

func workspaceLinks(e *env) {
	b := e.inWorkspace(e.checkout(oddLinks), sandbox.Spec{})
	assert.Equal(e, ".git\ndangling\ndir\nself\nto-dir", b.output(guest("ls", ".")))
	out := e.TempDir()
	require.NoError(e, b.files.CopyOut(e.ctx, ".", out))
	assert.Equal(e, oddLinks, e.contentsOf(out, false))
	assert.Empty(e, e.git(out, "status", "--porcelain"))
	assert.Empty(e, b.patch(workspace.Review{}))
}

func workspaceConfines(e *env) {
	dir := e.checkout(map[string]string{"file": "inside"})
	canary := filepath.Join(dir, "..", "canary")
	require.NoError(e, os.WriteFile(canary, []byte("the canary"), 0o644))
	b := e.inWorkspace(dir, sandbox.Spec{})
	for link, target := range map[string]string{"l": "../canary", "absolute": canary, "near": "file"} {
		require.NoError(e, b.files.Symlink(e.ctx, target, link))
	}
	assert.Equal(e, "inside", b.output(guest("cat", "near")))
	for _, link := range []string{"l", "absolute"} {
		b.failure(guest("cat", link))
		_, err := b.files.ReadFile(e.ctx, link)
		require.ErrorIs(e, err, fs.ErrNotExist)
		b.run(guest("write", link, "changed"))
	}

	changes := b.changes()
	var patch bytes.Buffer
	for _, err := range []error{changes.WritePatch(e.ctx, &patch, workspace.Review{}), changes.Apply(e.ctx, workspace.Review{})} {
		require.ErrorIs(e, err, workspace.ErrRefused)
		assert.ErrorContains(e, err, "absolute")
	}
	assert.Empty(e, patch.String())
	require.NoError(e, changes.Apply(e.ctx, workspace.Review{Skip: []string{"l", "absolute"}}))
	assert.Equal(e, map[string]string{"file": "inside", "near": "-> file"}, e.contentsOf(dir, false))
	assert.Equal(e, "the canary", readText(e, canary))
	store, err := e.manager.Snapshots()
	require.NoError(e, err)
	found, err := store.Scan(e.ctx, changes.Snapshot(), map[string]string{"canary": "the canary"})
	require.NoError(e, err)
	assert.Empty(e, found)
	assert.Subset(e, b.decisions(), []string{"denied patch apply added l mode link", "allowed patch apply added near mode link"})
}

var (
	beforeEdits = map[string]string{
		"old": strings.Repeat("a line that moves\n", 20), "edited": "one\n", "deleted": "gone\n", "script": "#!/bin/sh\n",
		"latin1": "caf\xe9\n", "crlf": "one\r\ntwo\r\n", ".gitignore": "*.log\n",
	}
	afterEdits = map[string]string{
		"new": beforeEdits["old"], "edited": "two\n", "script": "+x #!/bin/sh\n", "binary": "\x00\xff\x01",
		"latin1": "th\xe9\n", "crlf": "one\r\n2\r\n", ".gitignore": "*.log\n",
	}
)

// edit turns beforeEdits into afterEdits, and calls halfway on the way.
func (b box) edit(halfway func()) {
	b.output(guest("rename", "old", "new"))
	b.output(guest("write", "edited", afterEdits["edited"]))
	b.output(guest("remove", "deleted"))
	halfway()
	require.NoError(b, b.files.Chmod(b.ctx, "script", 0o755))
	for _, name := range []string{"binary", "latin1", "crlf"} {
		b.write(name, afterEdits[name])
	}
	b.write("build.log", "ignored")
}

func (b box) assertPatchWorks() {
	twin, file := b.checkout(beforeEdits), filepath.Join(b.TempDir(), "patch")
	patch := b.patch(workspace.Review{})
	assert.Contains(b, patch, "rename from old\nrename to new\n")
	require.NoError(b, os.WriteFile(file, []byte(patch), 0o644))
	b.git(twin, "apply", file)
	assert.Equal(b, afterEdits, b.contentsOf(twin, false))
}

func workspaceChanges(e *env) {
	dir := e.checkout(beforeEdits)
	b := e.inWorkspace(dir, sandbox.Spec{})
	b.edit(func() {})
	discarded := b.changes()
	require.NoError(e, discarded.Discard(e.ctx))
	require.ErrorIs(e, discarded.Apply(e.ctx, workspace.Review{}), sandbox.ErrNotFound)
	b.assertPatchWorks()

	require.NoError(e, os.WriteFile(filepath.Join(dir, "latin1"), []byte("the host's"), 0o644))
	meanwhile, changes := e.contentsOf(dir, true), b.changes()
	err := changes.Apply(e.ctx, workspace.Review{})
	require.ErrorIs(e, err, workspace.ErrConflict)
	assert.ErrorContains(e, err, "latin1")
	assert.Equal(e, meanwhile, e.contentsOf(dir, true))

	require.NoError(e, os.WriteFile(filepath.Join(dir, "latin1"), []byte(beforeEdits["latin1"]), 0o644))
	require.NoError(e, changes.Apply(e.ctx, workspace.Review{}))
	assert.Equal(e, afterEdits, e.contentsOf(dir, false))
}

func workspaceLitter(e *env) {
	dir, spec := e.checkout(oddLinks), sandbox.Spec{}
	require.NoError(e, os.WriteFile(filepath.Join(dir, ".env"), []byte("KEY=dummy"), 0o600))
	before := e.contentsOf(dir, true)
	if e.caps.Has(provider.Egress) { // which puts its authority in the guest
		spec.Egress = egress.Policy{Allow: []string{"api.test"}, Secrets: secretFor("api.test")}
	}
	b := e.inWorkspace(dir, spec)
	b.failure(guest("cat", ".env"))
	assert.Empty(e, b.patch(workspace.Review{}))
	require.NoError(e, b.changes().Apply(e.ctx, workspace.Review{}))
	require.NoError(e, b.Close())
	assert.Equal(e, before, e.contentsOf(dir, true))

	stateDir := testenv.TempDir(e)
	e.crash(orders{StateDir: stateDir, Checkout: dir})
	assert.Equal(e, before, e.contentsOf(dir, true))
	next := e.open(e.T, stateDir)
	assert.Equal(e, before, e.contentsOf(dir, true))
	e.assertCrashIsRecorded(next, "allowed patch patch added unreviewed mode 0644")
	kept := e.keptNames(next)
	require.Len(e, kept, 1, "a workspace outlives its owner, although its sandbox has no name")
	assert.Contains(e, e.savedPatch(next, kept[0]), "+++ b/unreviewed")
}

// assertCrashIsRecorded wants every log to verify, and one that tells of a crash to hold a decision.
func (e *env) assertCrashIsRecorded(m *sandbox.Manager, decision string) {
	logs, err := m.Audit()
	require.NoError(e, err)
	all, err := logs.List(e.ctx)
	require.NoError(e, err)
	var survived []string
	for _, info := range all {
		report, records := e.recordOf(m, info.ID)
		if assert.True(e, report.Ended); report.Crashes == 1 {
			survived = append(survived, decisionsIn(records)...)
		}
	}
	assert.Contains(e, survived, decision)
}

func workspaceLasts(e *env) {
	dir, m := e.checkout(map[string]string{"file": "one"}), e.manager
	b := e.inWorkspace(dir, sandbox.Spec{Name: "workspace", Persistence: sandbox.Directory})
	defer func() { assert.NoError(e, m.Remove(e.ctx, "workspace")) }()
	b.write("file", "two")
	require.NoError(e, b.Pause(e.ctx))
	b = e.resume(m, "workspace", sandbox.Spec{})
	b.write(".envrc", "export A=1")
	b.write(".github/workflows/ci.yml", "on: push")
	changes := b.changes()
	require.NoError(e, b.Close())
	require.ErrorIs(e, changes.Apply(e.ctx, workspace.Review{Skip: []string{".envrc", ".github"}}), sandbox.ErrClosed, "it could not be recorded")

	changes = e.create(sandbox.Spec{Mounts: []sandbox.Mount{{Path: sandbox.WorkspaceDir, Snapshot: changes.Snapshot()}}}).changes()
	require.ErrorIs(e, changes.Apply(e.ctx, workspace.Review{Skip: []string{".envrc"}}), workspace.ErrNeedsApproval)
	require.NoError(e, changes.Apply(e.ctx, workspace.Review{Skip: []string{".envrc"}, Approve: []string{".github/workflows/ci.yml"}}))
	assert.Equal(e, map[string]string{"file": "two", ".github/workflows/ci.yml": "on: push"}, e.contentsOf(dir, false))
}

func workspaceSecret(e *env) {
	b := e.inWorkspace(e.checkout(map[string]string{"file": "one"}), sandbox.Spec{Egress: egress.Policy{Secrets: secretFor("api.test")}})
	b.write("notes", "the key is "+dummySecret)
	_, err := b.Changes(e.ctx)
	require.ErrorIs(e, err, sandbox.ErrSecret)
	assert.ErrorContains(e, err, "notes")
	require.NoError(e, b.files.Remove(e.ctx, "notes"))
	assert.Empty(e, b.patch(workspace.Review{}))
}

func gitInside(e *env) {
	dir := e.checkout(beforeEdits)
	spec := sandbox.Spec{Image: e.gitImage()}
	if e.caps.Has(provider.Users) {
		spec.User = "1234:1234"
	}
	b := e.inWorkspace(dir, spec)
	git := func(args ...string) string {
		return b.output(sandbox.Cmd{Args: slices.Concat([]string{"git"}, author, args)})
	}
	assert.Empty(e, git("status", "--porcelain"))
	b.edit(func() {
		git("add", "-A")
		git("commit", "-qm", "half")
	})
	assert.Equal(e, "2", git("rev-list", "--count", "HEAD"))
	b.assertPatchWorks()
}

// gitImage has this machine's git, with the libraries that it needs.
func (e *env) gitImage() string {
	program := testenv.Tool(e, "git")
	needed, err := exec.CommandContext(e.ctx, "ldd", program).Output()
	require.NoError(e, err)
	files := layer{file("bin/git", 0o755, readText(e, program))}
	for word := range strings.FieldsSeq(string(needed)) {
		if library, isPath := strings.CutPrefix(word, "/"); isPath {
			files = append(files, file(library, 0o755, readText(e, word)))
		}
	}
	return e.imageWith(ocispec.ImageConfig{}, files)
}

func decisionsIn(records []audit.Record) (all []string) {
	for _, r := range records {
		if r.Verdict != "" {
			r.Target, r.SHA256 = "", ""
			all = append(all, string(r.Verdict)+" "+r.String())
		}
	}
	return all
}
