package tools

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/sandbox/sandbox"
)

// maxEdited bounds the size of a file that edit_file changes, since the whole file is in memory.
const maxEdited = 8 << 20

type writeInput struct {
	Path    string `json:"path" jsonschema:"a file in the sandbox"`
	Content string `json:"content" jsonschema:"all of its text"`
}

// writeFile is the tool write_file.
func (s *Set) writeFile(ctx context.Context, files sandbox.Files, in writeInput, r *reply) error {
	if err := s.writing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.writing.Release(1)
	if err := files.WriteFile(ctx, in.Path, []byte(in.Content), 0); err != nil {
		return err
	}
	r.note("Wrote %d bytes.", len(in.Content))
	return nil
}

type editInput struct {
	Path string `json:"path" jsonschema:"a file in the sandbox"`
	Old  string `json:"old_text" jsonschema:"the text to replace, exactly as it is in the file"`
	New  string `json:"new_text" jsonschema:"what takes its place"`
	All  bool   `json:"replace_all,omitempty" jsonschema:"replace it wherever it occurs"`
}

// editFile is the tool edit_file.
func (s *Set) editFile(ctx context.Context, files sandbox.Files, in editInput, r *reply) error {
	if in.Old == "" {
		return errors.New("old_text is empty; to create a file, use write_file")
	}
	if err := s.writing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.writing.Release(1)
	file, err := files.Open(ctx, in.Path)
	if err != nil {
		return err
	}
	data, err := io.ReadAll(io.LimitReader(file, maxEdited+1))
	closeErr := file.Close()
	if err := errors.Join(err, closeErr); err != nil {
		return err
	}

	text := string(data)
	// A model seldom types CRLF, so its texts are converted for a file that has no other line ending.
	if breaks := strings.Count(text, "\n"); breaks > 0 && breaks == strings.Count(text, "\r\n") {
		toCRLF := strings.NewReplacer("\r\n", "\r\n", "\n", "\r\n")
		in.Old, in.New = toCRLF.Replace(in.Old), toCRLF.Replace(in.New)
	}
	count := strings.Count(text, in.Old)
	at := strings.Index(text, in.Old)
	switch {
	case len(text) > maxEdited, len(text)+count*(len(in.New)-len(in.Old)) > maxEdited:
		return fmt.Errorf("the file has, or would have, more than %d MiB; change it with run_command", maxEdited>>20)
	case count == 0:
		return errors.New("old_text is not in the file, so nothing was changed; " +
			"read the file again, and copy the text with its white space")
	case !in.All && at != strings.LastIndex(text, in.Old): // count misses occurrences that overlap
		return fmt.Errorf("old_text occurs %d times, so nothing was changed; "+
			"add the lines around it, or set replace_all", max(count, 2))
	}
	if err := files.WriteFile(ctx, in.Path, []byte(strings.ReplaceAll(text, in.Old, in.New)), 0); err != nil {
		return err
	}
	line := 1 + strings.Count(text[:at], "\n")
	if count == 1 {
		r.note("Replaced it at line %d.", line)
	} else {
		r.note("Replaced it %d times, from line %d.", count, line)
	}
	return nil
}
