package workspace

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/git/gitrepo"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// This file turns a guest's commits into edits of the workspace's tree. The two need not start from the same files: the
// workspace may have taken in the host's edits, or the guest's own earlier commits, since its repository was made.

// A guestCommit is one commit, with the files that it changes. A zero Blob is a removal.
type guestCommit struct {
	gitrepo.Commit
	files map[string]gitrepo.Blob
}

// A guestHistory is the guest's new commits.
type guestHistory struct {
	*Changes
	forest  merkle.Forest
	objects *gitrepo.Objects
	commits []guestCommit
	// first has what each file that some commit changes was before the commits.
	first map[string]gitrepo.Blob
	// working has the guest's present files, where those differ from the workspace's. A zero Node is a removal.
	working map[string]merkle.Node
	// convertedBase has the workspace's files that git would store with other line endings or modes, as git would store
	// them.
	convertedBase map[string]merkle.Node
	// baseFiles finds the workspace's files.
	baseFiles finder
	// needsApproval has the paths of the changes that need approval.
	needsApproval map[string]bool
	// dropsCR has the paths at which git on the host stores each CRLF as LF.
	dropsCR map[string]bool
}

// readHistory reads the commits in the guest's tree top. changes are those of the guest's files that may leave.
// The caller closes the result's objects.
func (c *Changes) readHistory(
	ctx context.Context, t *catalog.Tx, top merkle.Node, changes []*change,
) (h *guestHistory, err error) {
	h = &guestHistory{
		Changes: c, forest: t.Forest, first: map[string]gitrepo.Blob{}, working: editsOf(changes),
		convertedBase: map[string]merkle.Node{}, baseFiles: newFinder(t.Forest, c.base),
		needsApproval: map[string]bool{}, dropsCR: map[string]bool{},
	}
	for _, ch := range changes {
		if ch.NeedsApproval {
			addPaths(h.needsApproval, ch)
		}
	}
	repository := storedGit{t.Forest, c.workspace.record.Format, top}
	if h.objects, err = repository.objects(ctx); err != nil {
		return nil, err
	}
	err = h.read(ctx, repository)
	if err == nil {
		err = h.convertEndings(ctx, changes)
	}
	if err != nil {
		h.objects.Close()
		return nil, err
	}
	return h, nil
}

// addPaths adds the old and the new path of ch to set.
func addPaths(set map[string]bool, ch *change) {
	for _, s := range []side{ch.old, ch.current} {
		if s.exists() {
			set[s.path] = true
		}
	}
}

func (h *guestHistory) read(ctx context.Context, repository storedGit) error {
	commits, tree, err := repository.commitsSince(ctx, h.objects, storedGit{h.forest, repository.format, h.base})
	if err != nil {
		return err
	}
	names := maxNames
	for _, commit := range commits {
		files := map[string]gitrepo.Blob{}
		err := h.objects.Diff(ctx, tree, commit.Tree, &names, func(name string, old, current gitrepo.Blob) {
			if old.Mode == gitrepo.Submodule || current.Mode == gitrepo.Submodule {
				return // its files are plain ones in the workspace, and leave as work that was not committed
			}
			if _, isKnown := h.first[name]; !isKnown {
				h.first[name] = old
			}
			files[name] = current
		})
		if err != nil {
			return err
		}
		h.commits = append(h.commits, guestCommit{commit, files})
		tree = commit.Tree
	}
	if len(h.first) > maxChanges {
		return errTooManyChanges
	}
	for _, name := range slices.Sorted(maps.Keys(h.first)) {
		if err := h.align(ctx, name); err != nil {
			return err
		}
	}
	return nil
}

// align drops a file from the commits that the workspace has left behind. Replaying those would undo what the host
// has done since.
func (h *guestHistory) align(ctx context.Context, name string) error {
	base, err := h.baseFiles.find(name)
	if err != nil {
		return err
	}
	if base.Mode.IsDir() {
		base = merkle.Node{}
	}
	working, isChanged := h.working[name]
	if !isChanged {
		working = base
	}
	versions := []gitrepo.Blob{h.first[name]}
	for _, commit := range h.commits {
		if blob, changes := commit.files[name]; changes {
			versions = append(versions, blob)
		}
	}
	baseBlob, converted, err := h.asCommitted(ctx, base, versions)
	if err != nil {
		return err
	}
	if converted != nil {
		h.convertedBase[name] = *converted
	}
	keepsMode := plainMode(working.Mode) == plainMode(base.Mode)
	if converted != nil && keepsMode {
		working.Mode = converted.Mode
	}
	workingBlob, converted, err := h.asCommitted(ctx, working, versions[len(versions)-1:])
	if err != nil {
		return err
	}
	if converted != nil {
		converted.Mode = working.Mode // the guest may have changed it since the commit
		working = *converted
	}
	if isChanged {
		h.working[name] = working
	}
	if baseBlob != versions[0] {
		h.dropOutdated(name, baseBlob, workingBlob)
	}
	if h.needsApproval[name] {
		h.dropUnlisted(name, workingBlob)
	}
	return nil
}

// dropUnlisted takes a file out of each commit that does not have the guest's present version. That is the version
// which a person has read and approved, and git am would run an earlier version of a hook.
func (h *guestHistory) dropUnlisted(name string, working gitrepo.Blob) {
	for _, commit := range h.commits {
		if commit.files[name] != working {
			delete(commit.files, name)
		}
	}
}

// dropOutdated takes a file out of the commits up to the last that has the workspace's version. If none has that, only
// a commit that has the guest's present version is known to be later.
func (h *guestHistory) dropOutdated(name string, base, working gitrepo.Blob) {
	last := -1
	for i, commit := range h.commits {
		if blob, changes := commit.files[name]; changes && blob == base {
			last = i
		}
	}
	for i, commit := range h.commits {
		if i <= last || last < 0 && commit.files[name] != working {
			delete(commit.files, name)
		}
	}
}

// asCommitted returns the blob that a file is. If it is one of versions but for its CRLFs or its mode, git has
// converted it, and converted is that form of the file.
func (h *guestHistory) asCommitted(
	ctx context.Context, file merkle.Node, versions []gitrepo.Blob,
) (_ gitrepo.Blob, converted *merkle.Node, _ error) {
	if file.Name == "" || !isFileOrLink(file.Mode) || file.Size() > gitrepo.MaxObject {
		return gitrepo.Blob{}, nil, nil
	}
	var contents bytes.Buffer
	if err := (side{path: file.Name, node: file}).copy(ctx, h.forest, &contents); err != nil {
		return gitrepo.Blob{}, nil, err
	}
	format := h.workspace.record.Format
	blob := gitrepo.Blob{Mode: gitrepo.ModeOf(file.Mode), ID: format.BlobID(contents.Bytes())}
	if !h.workspace.Options().History || slices.Contains(versions, blob) || blob.Mode == gitrepo.Link {
		return blob, nil, nil
	}
	forms := [][]byte{contents.Bytes()}
	if gitrepo.HasCRLF(contents.String()) {
		forms = append(forms, withLF(contents.Bytes()))
	}
	for _, form := range forms {
		id := format.BlobID(form)
		isSame := func(v gitrepo.Blob) bool { return v.ID == id && v.Mode != gitrepo.Link }
		if i := slices.IndexFunc(versions, isSame); i >= 0 {
			node, err := h.store(file.Name, versions[i].Mode, form)
			return versions[i], &node, err
		}
	}
	return blob, nil, nil
}

// nodeOf stores a file of a commit, unless it holds a secret.
func (h *guestHistory) nodeOf(ctx context.Context, name string, blob gitrepo.Blob) (merkle.Node, error) {
	if blob.ID == "" {
		return merkle.Node{}, nil
	}
	if err := checkLength(name); err != nil {
		return merkle.Node{}, err
	}
	contents, err := h.objects.Read(ctx, "blob", blob.ID)
	if err != nil {
		return merkle.Node{}, err
	}
	if err := h.refuseSecrets(contents); err != nil {
		return merkle.Node{}, err
	}
	if h.dropsCR[name] && blob.Mode != gitrepo.Link {
		contents = withLF(contents)
	}
	return h.store(path.Base(name), blob.Mode, contents)
}

// checkLength refuses a path that git's trees can have, but a stored tree cannot.
func checkLength(name string) error {
	if isTooLong(name) {
		return errLongPath
	}
	for part := range strings.SplitSeq(name, "/") {
		if len(part) > tree.MaxName {
			return errLongName
		}
	}
	return nil
}

// store makes the node of a file or a link.
func (h *guestHistory) store(name string, mode gitrepo.Mode, contents []byte) (node merkle.Node, _ error) {
	node = merkle.Node{Name: name, Mode: fs.FileMode(mode).Perm()}
	if mode == gitrepo.Link {
		node.Mode, node.Target = fs.ModeSymlink|0o777, string(contents)
		if node.Target == "" || len(node.Target) > maxPath || strings.Contains(node.Target, "\x00") {
			return node, errSpecial
		}
		return node, nil
	}
	w := h.forest.NewFileWriter()
	_, writeErr := w.Write(contents)
	extents, err := w.End()
	node.Extents = extents
	return node, cmp.Or(writeErr, err)
}

// refuseSecrets fails if contents hold one of [Gate.Secrets].
func (c *Changes) refuseSecrets(contents []byte) error {
	scanner := catalog.NewScanner(c.gate.Secrets)
	scan := scanner.Over(".", nil)
	if err := cmp.Or(scan.Entry(provider.Entry{Path: "file"}), scan.Data(contents)); err != nil {
		return err
	}
	if len(scanner.Findings) > 0 {
		return refuse(fmt.Sprintf("a commit holds the secret %.64q", scanner.Findings[0].Secret))
	}
	return nil
}
