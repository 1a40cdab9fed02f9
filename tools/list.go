package tools

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/sandbox/sandbox"
)

type listInput struct {
	Path  string `json:"path,omitempty" jsonschema:"a directory in the sandbox; the default is the working directory"`
	Depth int    `json:"depth,omitempty" jsonschema:"1 (default) to 8 levels; .git and node_modules are not entered"`
}

// listFiles is the tool list_files. It goes level by level, so that the deepest entries are the ones left out.
func listFiles(ctx context.Context, files sandbox.Files, in listInput, r *reply) error {
	if in.Depth < 0 || in.Depth > maxDepth {
		return fmt.Errorf("depth must be from 1 to %d", maxDepth)
	}
	var lines []string
	var leftOut int
	room := r.room
	dirs := []string{""} // still to be listed, relative to in.Path
	for ; len(dirs) > 0 && leftOut == 0; dirs = dirs[1:] {
		entries, err := files.List(ctx, path.Join(cmp.Or(in.Path, "."), dirs[0]))
		if errors.Is(err, fs.ErrPermission) && dirs[0] != "" {
			lines = append(lines, quoteIfNeeded(dirs[0])+"/ cannot be read")
			room -= len(lines[len(lines)-1]) + 1
		} else if err != nil {
			return err
		}
		for i, entry := range entries {
			name := path.Join(dirs[0], entry.Name)
			line := describeEntry(name, entry)
			room -= len(line) + 1
			if room < 0 {
				leftOut = len(entries) - i
				break
			}
			lines = append(lines, line)
			depth := strings.Count(name, "/") + 1
			if entry.Mode.IsDir() && depth < in.Depth && entry.Name != ".git" && entry.Name != "node_modules" {
				dirs = append(dirs, name)
			}
		}
	}
	slices.Sort(lines)
	r.add("", strings.Join(lines, "\n"), 0)
	if leftOut > 0 {
		r.note("[%d more entries are left out, and %d directories were not entered. "+
			"List one of them, or use glob.]", leftOut, len(dirs))
	} else if len(lines) == 0 {
		r.note("The directory is empty.")
	}
	return nil
}

// describeEntry returns the line for one entry of a listing.
func describeEntry(name string, entry sandbox.FileInfo) string {
	name = quoteIfNeeded(name)
	switch {
	case entry.Mode.IsDir():
		return name + "/"
	case entry.Mode&fs.ModeSymlink != 0:
		return name + " -> " + quoteIfNeeded(entry.LinkTarget)
	case entry.Mode.IsRegular():
		return fmt.Sprintf("%s (%d bytes)", name, entry.Size)
	}
	return name + " (not a regular file)"
}
