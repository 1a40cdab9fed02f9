package mcp

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandbox/sandbox"
)

const (
	// fileTimeout is for a guest that answers slowly, or never.
	fileTimeout = 2 * time.Minute
	maxDepth    = 8
)

func briefly[In any](handle func(context.Context, sandbox.Files, In, *reply) error) func(context.Context, sandbox.Sandbox, In, *reply) error {
	return func(ctx context.Context, sb sandbox.Sandbox, in In, r *reply) error {
		ctx, cancel := context.WithTimeout(ctx, fileTimeout)
		defer cancel()
		return handle(ctx, sb.Files(), in, r)
	}
}

type readInput struct {
	Path  string `json:"path" jsonschema:"a file in the sandbox"`
	First int    `json:"first_line,omitempty" jsonschema:"the line to start at, counting from 1"`
	Lines int    `json:"lines,omitempty" jsonschema:"the most lines to read"`
}

func readFile(ctx context.Context, files sandbox.Files, in readInput, r *reply) error {
	if in.First < 0 || in.Lines < 0 {
		return errors.New("first_line and lines cannot be negative")
	}
	info, err := files.Stat(ctx, in.Path)
	if err != nil {
		return err
	}
	if info.Mode.IsDir() {
		return fmt.Errorf("%q is a directory; use list_files", in.Path)
	}
	file, err := files.Open(ctx, in.Path)
	if err != nil {
		return err
	}
	defer file.Close()
	text := bufio.NewReaderSize(file, r.room)
	start, err := text.Peek(512)
	switch kind := http.DetectContentType(start); {
	case err != nil && !errors.Is(err, io.EOF):
		return err
	case slices.Contains(imageTypes, kind):
		image, err := io.ReadAll(io.LimitReader(text, maxImage+1))
		r.addImage(image)
		r.note("An %s of %d bytes.", kind, info.Size)
		return err
	case bytes.IndexByte(start, 0) >= 0:
		return fmt.Errorf("%q is not UTF-8 text: it has %d bytes of %s; look at it with run_command or run_code", in.Path, info.Size, kind)
	}
	return readLines(text, info.Size, in, r)
}

// readLines shows whole lines, unless the first is too long by itself. The buffer has the size of the reply.
func readLines(text *bufio.Reader, size int64, in readInput, r *reply) error {
	var shown []byte
	defer func() { r.add("", string(shown), 0) }()
	first, offset := max(in.First, 1), int64(0)
	for line := 1; ; {
		piece, err := text.ReadSlice('\n')
		isPart := errors.Is(err, bufio.ErrBufferFull)
		switch {
		case err != nil && !isPart && !errors.Is(err, io.EOF):
			return err
		case len(piece) == 0 && offset == 0:
			r.note("The file is empty.")
			return nil
		case len(piece) == 0 && shown == nil:
			return fmt.Errorf("the file ends before line %d", first)
		case len(piece) == 0:
			return nil
		case line < first && offset > sandbox.MaxReadFile:
			return fmt.Errorf("line %d is past the first %d MiB; read it with run_command", first, sandbox.MaxReadFile>>20)
		case line < first:
		case isPart && shown == nil:
			shown = bytes.Clone(piece)
			r.note("[Line %d is cut after %d bytes, and %d of the file's bytes follow. Read the rest of it with run_command, or go on with first_line %d.]",
				line, len(piece), max(0, size-offset-int64(len(piece))), line+1)
			return nil
		case len(shown)+len(piece) > r.room, in.Lines > 0 && line-first == in.Lines:
			r.note("[Lines %d to %d are shown, and %d bytes follow. Go on with first_line %d.]", first, line-1, max(0, size-offset), line)
			return nil
		default:
			shown = append(shown, piece...)
		}
		if offset += int64(len(piece)); !isPart {
			line++
		}
	}
}

type listInput struct {
	Path  string `json:"path,omitempty" jsonschema:"a directory in the sandbox; the default is the working directory"`
	Depth int    `json:"depth,omitempty" jsonschema:"how many levels to list, from 1, which is the default, to 8; .git and node_modules are not entered"`
}

// listFiles goes level by level, so that what is cut is the deepest.
func listFiles(ctx context.Context, files sandbox.Files, in listInput, r *reply) error {
	if in.Depth < 0 || in.Depth > maxDepth {
		return fmt.Errorf("depth must be from 1 to %d", maxDepth)
	}
	var lines []string
	room, leftOut := r.room, 0
	dirs := []string{""}
	for ; len(dirs) > 0 && leftOut == 0; dirs = dirs[1:] {
		entries, err := files.List(ctx, path.Join(cmp.Or(in.Path, "."), dirs[0]))
		if errors.Is(err, fs.ErrPermission) && dirs[0] != "" {
			lines = append(lines, quoteIfOdd(dirs[0])+"/ cannot be read")
			room -= len(lines[len(lines)-1]) + 1
		} else if err != nil {
			return err
		}
		for i, entry := range entries {
			name := path.Join(dirs[0], entry.Name)
			line := describeEntry(name, entry)
			if room -= len(line) + 1; room < 0 {
				leftOut = len(entries) - i
				break
			}
			lines = append(lines, line)
			if entry.Mode.IsDir() && strings.Count(name, "/")+1 < in.Depth && entry.Name != ".git" && entry.Name != "node_modules" {
				dirs = append(dirs, name)
			}
		}
	}
	slices.Sort(lines)
	r.add("", strings.Join(lines, "\n"), 0)
	if leftOut > 0 {
		r.note("[%d more entries are left out, and %d directories were not entered. List one of them, or search with run_command.]", leftOut, len(dirs))
	} else if len(lines) == 0 {
		r.note("The directory is empty.")
	}
	return nil
}

func describeEntry(name string, entry sandbox.FileInfo) string {
	switch name = quoteIfOdd(name); {
	case entry.Mode.IsDir():
		return name + "/"
	case entry.Mode&fs.ModeSymlink != 0:
		return name + " -> " + quoteIfOdd(entry.LinkTarget)
	case entry.Mode.IsRegular():
		return fmt.Sprintf("%s (%d bytes)", name, entry.Size)
	}
	return name + " (not a regular file)"
}

// quoteIfOdd keeps a name to one line.
func quoteIfOdd(name string) string {
	if quoted := strconv.Quote(name); len(quoted) > len(name)+2 {
		return quoted
	}
	return name
}
