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

var workspaceCases = withPersistence(provider.Filesystem,
	newCase("LinksAreCopiedAsLinks", workspaceLinks),
	newCase("ALinkDoesNotLeadOut", workspaceConfines),
	newCase("EveryKindOfChangeComesBack", workspaceChanges),
	newCase("NothingIsLittered", checkoutIsLeftClean),
	newCase("ItOutlivesItsSandbox", workspaceOutlivesSandbox),
	newCase("ASecretStaysIn", workspaceSecret, provider.Egress),
	newCase("ASecretBesideTheChangesIsNoObstacle", secretBesideChanges),
	newCase("ItIsKeptAtEachEndButClose", workspaceAtEachEnd),
	newCase("ItOutlivesItsEngine", workspaceOutlivesEngine, provider.Subprocesses),
	newCase("TheSnapshotsOfChangesAreBounded", changesAreBounded),
	newCase("GitWorksInside", gitInside, provider.OCIImages),
)

// git runs git on the host, with none of this machine's configuration, and returns the output.
func (e *env) git(dir string, args ...string) string {
	e.Helper()
	cmd := exec.CommandContext(e.ctx, testenv.Tool(e, "git"), slices.Concat(gitAuthorArgs, args)...)
	cmd.Dir = dir
	cmd.Env = []string{"HOME=" + e.TempDir(), "GIT_CONFIG_NOSYSTEM=1", "PATH=" + os.Getenv("PATH")}
	output, err := cmd.CombinedOutput()
	require.NoError(e, err, "git %q: %s", args, output)
	return string(output)
}

var gitAuthorArgs = []string{"-c", "user.name=test", "-c", "user.email=test@example.test"}

// checkout makes a clean repository of files, which maps names to texts. A text that starts with "-> " is a link's
// target.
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

// contentsOf describes a host tree in the form that checkout takes. An executable file's text starts with "+x ".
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
		if err != nil {
			return err
		}
		all[name] = readText(e, filepath.Join(dir, name))
		if info.Mode()&0o100 != 0 {
			all[name] = "+x " + all[name]
		}
		return nil
	}))
	return all
}

// inWorkspace creates a sandbox whose working directory is a workspace of dir.
func (e *env) inWorkspace(dir string, spec sandbox.Spec) testSandbox {
	e.Helper()
	spec.Dir = sandbox.WorkspaceDir
	b := e.create(spec)
	_, err := b.MountWorkspace(e.ctx, dir, workspace.Options{})
	require.NoError(e, err)
	return b
}

func (b testSandbox) changes() *workspace.Changes {
	b.Helper()
	changes, err := b.Changes(b.ctx)
	require.NoError(b, err)
	return changes
}

// patch returns the workspace's changes as a patch.
func (b testSandbox) patch(review workspace.Review) string {
	b.Helper()
	var patch bytes.Buffer
	require.NoError(b, b.changes().WritePatch(b.ctx, &patch, review))
	return patch.String()
}

var oddLinks = map[string]string{"dir/file": "text", "to-dir": "-> dir", "dangling": "-> nowhere", "self": "-> self"}

// workspaceLinks checks that symbolic links enter a workspace as links.
func workspaceLinks(e *env) {
	b := e.inWorkspace(e.checkout(oddLinks), sandbox.Spec{})
	assert.Equal(e, ".git\ndangling\ndir\nself\nto-dir", b.output(guest("ls", ".")))
	out := e.TempDir()
	require.NoError(e, b.files.CopyOut(e.ctx, ".", out))
	assert.Equal(e, oddLinks, e.contentsOf(out, false))
	assert.Empty(e, e.git(out, "status", "--porcelain"))
	assert.Empty(e, b.patch(workspace.Review{}))
}

// workspaceConfines checks that a link cannot reach outside the checkout, in the guest or when changes are applied.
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
		b.stderrOfFailure(guest("cat", link))
		_, err := b.files.ReadFile(e.ctx, link)
		require.ErrorIs(e, err, fs.ErrNotExist)
		b.run(guest("write", link, "changed"))
	}

	changes := b.changes()
	var patch bytes.Buffer
	for _, err := range []error{
		changes.WritePatch(e.ctx, &patch, workspace.Review{}), changes.Apply(e.ctx, workspace.Review{}),
	} {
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
	assert.Subset(e, b.decisions(),
		[]string{"denied patch apply added l mode link", "allowed patch apply added near mode link"})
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
func (b testSandbox) edit(halfway func()) {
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

// assertPatchWorks checks that git turns beforeEdits into afterEdits with the workspace's patch.
func (b testSandbox) assertPatchWorks() {
	twin := b.checkout(beforeEdits)
	file := filepath.Join(b.TempDir(), "patch")
	patch := b.patch(workspace.Review{})
	assert.Contains(b, patch, "rename from old\nrename to new\n")
	require.NoError(b, os.WriteFile(file, []byte(patch), 0o644))
	b.git(twin, "apply", file)
	assert.Equal(b, afterEdits, b.contentsOf(twin, false))
}

// workspaceChanges checks that each kind of change is applied, and that a conflict changes nothing.
func workspaceChanges(e *env) {
	dir := e.checkout(beforeEdits)
	b := e.inWorkspace(dir, sandbox.Spec{})
	b.edit(func() {})
	discarded := b.changes()
	require.NoError(e, discarded.Discard(e.ctx))
	require.ErrorIs(e, discarded.Apply(e.ctx, workspace.Review{}), sandbox.ErrNotFound)
	b.assertPatchWorks()

	require.NoError(e, os.WriteFile(filepath.Join(dir, "latin1"), []byte("the host's"), 0o644))
	meanwhile := e.contentsOf(dir, true)
	changes := b.changes()
	err := changes.Apply(e.ctx, workspace.Review{})
	require.ErrorIs(e, err, workspace.ErrConflict)
	assert.ErrorContains(e, err, "latin1")
	assert.Equal(e, meanwhile, e.contentsOf(dir, true))

	require.NoError(e, os.WriteFile(filepath.Join(dir, "latin1"), []byte(beforeEdits["latin1"]), 0o644))
	require.NoError(e, changes.Apply(e.ctx, workspace.Review{}))
	assert.Equal(e, afterEdits, e.contentsOf(dir, false))
}

// checkoutIsLeftClean checks that the checkout stays untouched, even if the owner is killed, and that a killed
// owner's workspace is kept.
func checkoutIsLeftClean(e *env) {
	dir := e.checkout(oddLinks)
	spec := sandbox.Spec{}
	require.NoError(e, os.WriteFile(filepath.Join(dir, ".env"), []byte("KEY=dummy"), 0o600))
	before := e.contentsOf(dir, true)
	if e.caps.Has(provider.Egress) { // egress writes a certificate in the guest
		spec.Egress = egress.Policy{Allow: []string{"api.test"}, Secrets: secretFor("api.test")}
	}
	b := e.inWorkspace(dir, spec)
	b.stderrOfFailure(guest("cat", ".env"))
	assert.Empty(e, b.patch(workspace.Review{}))
	require.NoError(e, b.changes().Apply(e.ctx, workspace.Review{}))
	require.NoError(e, b.Close())
	assert.Equal(e, before, e.contentsOf(dir, true))

	stateDir := testenv.TempDir(e)
	e.crashOwner(ownerConfig{StateDir: stateDir, Checkout: dir})
	assert.Equal(e, before, e.contentsOf(dir, true))
	next := e.open(e.T, stateDir)
	assert.Equal(e, before, e.contentsOf(dir, true))
	e.assertCrashIsRecorded(next, "allowed patch patch added unreviewed mode 0644")
	kept := e.keptNames(next)
	require.Len(e, kept, 1, "a workspace outlives its owner, although its sandbox has no name")
	assert.Contains(e, e.savedPatch(next, kept[0]), "+++ b/unreviewed")
}

// assertCrashIsRecorded checks that every audit log verifies, and that a log which records a crash contains
// decision.
func (e *env) assertCrashIsRecorded(m *sandbox.Manager, decision string) {
	logs, err := m.Audit()
	require.NoError(e, err)
	all, err := logs.List(e.ctx)
	require.NoError(e, err)
	var survived []string
	for _, info := range all {
		report, records := e.readLog(m, info.ID)
		assert.True(e, report.Ended)
		if report.Crashes == 1 {
			survived = append(survived, decisionsIn(records)...)
		}
	}
	assert.Contains(e, survived, decision)
}

// workspaceOutlivesSandbox checks that a workspace survives a pause, and that another sandbox can apply its changes.
func workspaceOutlivesSandbox(e *env) {
	dir := e.checkout(map[string]string{"file": "one"})
	m := e.manager
	b := e.inWorkspace(dir, sandbox.Spec{Name: "workspace", Persistence: sandbox.Directory})
	defer func() { assert.NoError(e, m.Remove(e.ctx, "workspace")) }()
	b.write("file", "two")
	require.NoError(e, b.Pause(e.ctx))
	b = e.resume(m, "workspace", sandbox.Spec{})
	b.write(".envrc", "export A=1")
	b.write(".github/workflows/ci.yml", "on: push")
	changes := b.changes()
	require.NoError(e, b.Close())
	require.ErrorIs(e, changes.Apply(e.ctx, workspace.Review{Skip: []string{".envrc", ".github"}}), sandbox.ErrClosed,
		"it could not be recorded")

	mount := sandbox.Mount{Path: sandbox.WorkspaceDir, Snapshot: changes.Snapshot()}
	changes = e.create(sandbox.Spec{Mounts: []sandbox.Mount{mount}}).changes()
	require.ErrorIs(e, changes.Apply(e.ctx, workspace.Review{Skip: []string{".envrc"}}), workspace.ErrNeedsApproval)
	require.NoError(e, changes.Apply(e.ctx, workspace.Review{
		Skip:    []string{".envrc"},
		Approve: []string{".github/workflows/ci.yml"},
	}))
	assert.Equal(e, map[string]string{"file": "two", ".github/workflows/ci.yml": "on: push"}, e.contentsOf(dir, false))
}

// workspaceSecret checks that Changes is refused while a changed file holds a secret.
func workspaceSecret(e *env) {
	dir := e.checkout(map[string]string{"file": "one"})
	b := e.inWorkspace(dir, sandbox.Spec{Egress: egress.Policy{Secrets: secretFor("api.test")}})
	b.write("notes", "the key is "+dummySecret)
	_, err := b.Changes(e.ctx)
	require.ErrorIs(e, err, sandbox.ErrSecret)
	assert.ErrorContains(e, err, "notes")
	require.NoError(e, b.files.Remove(e.ctx, "notes"))
	assert.Empty(e, b.patch(workspace.Review{}))
}

// gitInside checks that git works in a workspace, and that the patch includes what the guest has committed.
func gitInside(e *env) {
	dir := e.checkout(beforeEdits)
	spec := sandbox.Spec{Image: e.gitImage()}
	if e.caps.Has(provider.Users) {
		spec.User = "1234:1234"
	}
	b := e.inWorkspace(dir, spec)
	git := func(args ...string) string {
		return b.output(sandbox.Cmd{Args: slices.Concat([]string{"git"}, gitAuthorArgs, args)})
	}
	assert.Empty(e, git("status", "--porcelain"))
	b.edit(func() {
		git("add", "-A")
		git("commit", "-qm", "half")
	})
	assert.Equal(e, "2", git("rev-list", "--count", "HEAD"))
	b.assertPatchWorks()
}

// gitImage returns an image with this machine's git, and the libraries that git needs.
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

// decisionsIn describes each record that holds a decision, without the parts that differ between runs.
func decisionsIn(records []audit.Record) (all []string) {
	for _, r := range records {
		if r.Verdict != "" {
			r.Target = ""
			r.SHA256 = ""
			all = append(all, string(r.Verdict)+" "+r.String())
		}
	}
	return all
}
