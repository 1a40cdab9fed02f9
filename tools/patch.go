package tools

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strings"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/workspace"
)

type patchInput struct {
	Path string `json:"path,omitempty" jsonschema:"show only this file or directory of the workspace"`
}

// showPatch is the tool show_patch. It lists the changed files under a path, and shows the start of their patch.
func showPatch(ctx context.Context, sb sandbox.Sandbox, in patchInput, r *reply) error {
	changes, err := sb.Changes(ctx)
	if errors.Is(err, sandbox.ErrNotFound) {
		return errors.New("this sandbox has no workspace, so there is no patch; the user can give it one")
	}
	if changes == nil { // changes do come with ErrSecret, and mark the files that hold a secret as refused
		return err
	}
	defer changes.Discard(context.WithoutCancel(ctx)) //nolint:errcheck // if this fails, later changes displace these
	top := path.Clean(in.Path)
	if !path.IsAbs(top) {
		top = path.Join(sandbox.WorkspaceDir, top)
	}
	isWanted := func(name string) bool {
		fullPath := path.Join(sandbox.WorkspaceDir, name)
		return name != "" && strings.HasPrefix(fullPath+"/", strings.TrimSuffix(top, "/")+"/")
	}

	var review workspace.Review
	var summary strings.Builder
	for _, f := range changes.Files() {
		// To skip a file that a directory has replaced would skip everything in the directory.
		isAboveTop := strings.HasPrefix(top, path.Join(sandbox.WorkspaceDir, f.Path)+"/")
		wanted := isWanted(f.Path) || isWanted(f.OldPath) || isAboveTop
		if wanted {
			fmt.Fprintf(&summary, "%s %s%s\n", f.Op, quoteIfNeeded(f.Path), whyNotShown(f))
		}
		if !wanted || whyNotShown(f) != "" {
			review.Skip = append(review.Skip, f.Path)
		}
	}
	if summary.Len() == 0 {
		r.note("There are no changes in %s.", quoteIfNeeded(shorten(top, 0, maxNote)))
		return nil
	}
	files := shorten(summary.String(), 0, r.room/4)
	r.add("files", files, 0)
	patch := &prefixWriter{room: r.room - len(files)}
	if err := changes.WritePatch(ctx, patch, review); err != nil {
		return err
	}
	r.add("patch", string(patch.kept), 0)
	if patch.dropped > 0 {
		r.note("[%d more bytes of the patch are left out. Give a path to see a part of it.]", patch.dropped)
	}
	return nil
}

// whyNotShown returns the remark for a file that is left out of the patch, or "" if the file is in the patch.
func whyNotShown(f workspace.File) string {
	switch {
	case f.Refused != nil:
		return fmt.Sprintf(": not shown, and no patch can be applied until you undo it or the user skips it (%s)",
			quoteIfNeeded(messageOf(f.Refused)))
	case f.NeedsApproval:
		return ": not shown, since it could run by itself on the user's machine; tell the user, who must approve it"
	}
	return ""
}

// A prefixWriter keeps the first room bytes that are written to it, and counts the rest.
type prefixWriter struct {
	room    int
	kept    []byte
	dropped int64
}

func (w *prefixWriter) Write(data []byte) (int, error) {
	n := min(len(data), w.room-len(w.kept))
	w.kept = append(w.kept, data[:n]...)
	w.dropped += int64(len(data) - n)
	return len(data), nil
}
