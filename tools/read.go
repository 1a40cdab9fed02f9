package tools

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/sandbox/sandbox"
)

const (
	// fileTimeout bounds a file tool's wait for a guest that answers slowly, or never.
	fileTimeout = 2 * time.Minute
	maxDepth    = 8
)

// withFileTimeout makes a tool's handler of a function that needs only the files, and gives it fileTimeout.
func withFileTimeout[In any](handle func(context.Context, sandbox.Files, In, *reply) error) handler[In] {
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

// readFile is the tool read_file. It shows an image, or the lines of a text, and refuses any other file.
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
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	kind := http.DetectContentType(start)
	switch {
	case slices.Contains(imageTypes, kind):
		image, err := io.ReadAll(io.LimitReader(text, maxImage+1))
		r.addImage(image)
		r.note("An %s of %d bytes.", kind, info.Size)
		return err
	case bytes.IndexByte(start, 0) >= 0:
		return fmt.Errorf("%q is not UTF-8 text: it has %d bytes of %s; look at it with run_command or run_code",
			in.Path, info.Size, kind)
	}
	return readLines(text, info.Size, in, r)
}

// readLines shows whole lines, unless the first is too long by itself. The buffer of text must be as large
// as the reply's room, and size is that of the file.
func readLines(text *bufio.Reader, size int64, in readInput, r *reply) error {
	var shown []byte
	defer func() { r.add("", string(shown), 0) }()
	first := max(in.First, 1)
	var offset int64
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
		case line < first: // skipped
		case isPart && shown == nil:
			shown = bytes.Clone(piece)
			r.note("[Line %d is cut after %d bytes, and %d of the file's bytes follow. "+
				"Read the rest of it with run_command, or go on with first_line %d.]",
				line, len(piece), max(0, size-offset-int64(len(piece))), line+1)
			return nil
		case len(shown)+len(piece) > r.room, in.Lines > 0 && line-first == in.Lines:
			r.note("[Lines %d to %d are shown, and %d bytes follow. Go on with first_line %d.]",
				first, line-1, max(0, size-offset), line)
			return nil
		default:
			shown = append(shown, piece...)
		}
		offset += int64(len(piece))
		if !isPart {
			line++
		}
	}
}

// quoteIfNeeded quotes a name that has special characters, so that the name stays on one line.
func quoteIfNeeded(name string) string {
	if quoted := strconv.Quote(name); len(quoted) > len(name)+2 {
		return quoted
	}
	return name
}
