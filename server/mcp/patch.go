package mcp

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

func showPatch(ctx context.Context, sb sandbox.Sandbox, in patchInput, r *reply) error {
	changes, err := sb.Changes(ctx)
	if errors.Is(err, sandbox.ErrNotFound) {
		return errors.New("this sandbox has no workspace, so there is no patch; the user can start the server with one")
	}
	if changes == nil { // with ErrSecret they come too, and list the files that hold one as refused
		return err
	}
	defer changes.Discard(context.WithoutCancel(ctx)) //nolint:errcheck // then later ones push it out
	top := path.Clean(in.Path)
	if !path.IsAbs(top) {
		top = path.Join(sandbox.WorkspaceDir, top)
	}
	isWanted := func(name string) bool {
		return name != "" && strings.HasPrefix(path.Join(sandbox.WorkspaceDir, name)+"/", strings.TrimSuffix(top, "/")+"/")
	}

	var review workspace.Review
	var summary strings.Builder
	for _, f := range changes.Files() {
		// To skip a file that a directory has replaced would skip all that is in that.
		wanted := isWanted(f.Path) || isWanted(f.OldPath) || strings.HasPrefix(top, path.Join(sandbox.WorkspaceDir, f.Path)+"/")
		if wanted {
			fmt.Fprintf(&summary, "%s %s%s\n", f.Op, quoteIfOdd(f.Path), obstacleTo(f))
		}
		if !wanted || obstacleTo(f) != "" {
			review.Skip = append(review.Skip, f.Path)
		}
	}
	if summary.Len() == 0 {
		r.note("There are no changes in %s.", quoteIfOdd(shorten(top, 0, maxNote)))
		return nil
	}
	files := shorten(summary.String(), 0, r.room/4)
	r.add("files", files, 0)
	patch := &start{room: r.room - len(files)}
	if err := changes.WritePatch(ctx, patch, review); err != nil {
		return err
	}
	r.add("patch", string(patch.kept), 0)
	if patch.dropped > 0 {
		r.note("[%d more bytes of the patch are left out. Give a path to see a part of it.]", patch.dropped)
	}
	return nil
}

func obstacleTo(f workspace.File) string {
	switch {
	case f.Refused != nil:
		return fmt.Sprintf(": not shown, and no patch can be applied until you undo it or the user skips it (%s)", quoteIfOdd(f.Refused.Error()))
	case f.NeedsApproval:
		return ": not shown, since it could run by itself on the user's machine; tell the user, who must approve it"
	}
	return ""
}

// A start keeps the first bytes that are written to it, and counts the rest.
type start struct {
	room    int
	kept    []byte
	dropped int64
}

func (s *start) Write(data []byte) (int, error) {
	n := min(len(data), s.room-len(s.kept))
	s.kept, s.dropped = append(s.kept, data[:n]...), s.dropped+int64(len(data)-n)
	return len(data), nil
}
