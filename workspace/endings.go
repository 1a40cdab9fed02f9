package workspace

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/sandbox/sandbox/internal/git/gitrepo"
	"github.com/sandbox/sandbox/internal/store/merkle"
)

// git am patches the host's index, not its files. In a checkout that converts line endings, the index has LF where the
// workspace has CRLF, so a series must have LF there too.

// convertEndings finds the files that the host's index has with LF in the place of the workspace's CRLF. It fills
// h.dropsCR, and converts those files in h.convertedBase and h.working.
func (h *guestHistory) convertEndings(ctx context.Context, changes []*change) error {
	indexed := sync.OnceValues(h.workspace.indexedIDs) // most workspaces have no CRLF, and need no index
	touched := map[string]bool{}
	for name := range h.first {
		touched[name] = true
	}
	for _, ch := range changes {
		addPaths(touched, ch)
	}
	for _, name := range slices.Sorted(maps.Keys(touched)) {
		if err := h.convertBase(ctx, name, indexed); err != nil {
			return err
		}
	}
	for _, ch := range changes {
		if ch.Op == Renamed && h.dropsCR[ch.old.path] {
			h.dropsCR[ch.current.path] = true
		}
	}
	for name := range h.dropsCR {
		file := h.working[name]
		text, err := h.convertedText(ctx, file)
		if err != nil {
			return err
		}
		if text == nil {
			continue
		}
		if h.working[name], err = h.store(file.Name, gitrepo.ModeOf(file.Mode), text); err != nil {
			return err
		}
	}
	return nil
}

// convertBase converts one of the workspace's files, if the host's index has it so.
func (h *guestHistory) convertBase(ctx context.Context, name string, indexed func() (map[string]string, error)) error {
	file, err := h.baseFiles.find(name)
	if err != nil {
		return err
	}
	text, err := h.convertedText(ctx, file)
	if err != nil || text == nil {
		return err
	}
	ids, err := indexed()
	if r := h.workspace.record; err != nil || ids[r.Prefix+name] != r.Format.BlobID(text) {
		return err
	}
	h.dropsCR[name] = true
	if aligned, isConverted := h.convertedBase[name]; isConverted {
		file.Mode = aligned.Mode
	}
	h.convertedBase[name], err = h.store(file.Name, gitrepo.ModeOf(file.Mode), text)
	return err
}

// convertedText returns the contents of file with LF for each CRLF, or nil unless it is text that has a CRLF.
func (h *guestHistory) convertedText(ctx context.Context, file merkle.Node) ([]byte, error) {
	if !file.Mode.IsRegular() || file.Size() > gitrepo.MaxObject {
		return nil, nil
	}
	var contents bytes.Buffer
	if err := h.forest.Copy(ctx, &contents, file); err != nil {
		return nil, err
	}
	if text := withLF(contents.Bytes()); len(text) < contents.Len() {
		return text, nil
	}
	return nil, nil
}

// withLF returns contents with LF for each CRLF, unless they are binary.
func withLF(contents []byte) []byte {
	if !gitrepo.HasCRLF(string(contents)) {
		return contents
	}
	return bytes.ReplaceAll(contents, []byte("\r\n"), []byte("\n"))
}

// indexedIDs returns the ids in the index of the checkout's repository as it is now, by paths from the top of that.
func (w *Workspace) indexedIDs() (map[string]string, error) {
	repo, err := gitrepo.Around(w.record.Dir)
	if err != nil || repo == nil {
		return nil, err
	}
	return repo.IndexedIDs()
}
