package eino

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"
	"time"

	"github.com/cloudwego/eino/adk/filesystem"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/tools"
)

const (
	// maxRead bounds what one Read returns, and maxSkipped what comes before that in the file.
	maxRead, maxSkipped = 256 << 10, 256 << 20
	maxOutput           = 32 << 10
	commandTimeout      = 10 * time.Minute
)

// A Backend is eino's filesystem and shell, in the sandbox of a [tools.Set].
type Backend struct {
	set    *tools.Set
	byName map[string]tools.Tool
}

var (
	_ filesystem.Backend = (*Backend)(nil)
	_ filesystem.Shell   = (*Backend)(nil)
)

// NewBackend returns a backend that follows the set's sandbox through rollbacks and restarts.
func NewBackend(set *tools.Set) *Backend {
	b := &Backend{set, map[string]tools.Tool{}}
	for _, t := range set.Tools() {
		b.byName[t.Name] = t
	}
	return b
}

// Execute runs a command in the shell of the tool shell, which keeps its directory and variables. A command is stopped
// after ten minutes, and its output is cut to 32 KiB for each stream.
func (b *Backend) Execute(ctx context.Context, req *filesystem.ExecuteRequest) (*filesystem.ExecuteResponse, error) {
	sb := b.set.Sandbox()
	script := sandbox.Script{Text: req.Command, Timeout: commandTimeout, MaxCapture: maxOutput}
	if req.RunInBackendGround {
		script.Text = "{ " + req.Command + "\n} &"
	}
	result, err := sb.Shell(sandbox.ShellOptions{Name: "tools"}).Run(ctx, script)
	if err != nil {
		return nil, asMistake(sb, err)
	}
	output := string(result.Stdout) + string(result.Stderr)
	if result.TimedOut {
		output += fmt.Sprintf("\n[stopped after %v]", commandTimeout)
	}
	return &filesystem.ExecuteResponse{
		Output: strings.ToValidUTF8(output, "\uFFFD"), ExitCode: &result.ExitCode,
		Truncated: result.StdoutDropped+result.StderrDropped > 0,
	}, nil
}

// LsInfo lists a directory.
func (b *Backend) LsInfo(ctx context.Context, req *filesystem.LsInfoRequest) (all []filesystem.FileInfo, _ error) {
	sb := b.set.Sandbox()
	entries, err := sb.Files().List(ctx, cmp.Or(req.Path, "."))
	for _, entry := range entries {
		all = append(all, filesystem.FileInfo{
			Path: path.Join(req.Path, entry.Name), IsDir: entry.Mode.IsDir(), Size: entry.Size,
			ModifiedAt: entry.ModTime.UTC().Format(time.RFC3339),
		})
	}
	return all, asMistake(sb, err)
}

// Read returns some lines of a file. It refuses to return more than 256 KiB.
func (b *Backend) Read(ctx context.Context, req *filesystem.ReadRequest) (*filesystem.FileContent, error) {
	sb := b.set.Sandbox()
	file, err := sb.Files().Open(ctx, req.FilePath)
	if err != nil {
		return nil, asMistake(sb, err)
	}
	defer file.Close()
	rest := &io.LimitedReader{R: file, N: maxSkipped}
	lines := bufio.NewReaderSize(rest, maxRead)
	first := max(req.Offset, 1)
	var text []byte
	for number := 1; !errors.Is(err, io.EOF) && (req.Limit <= 0 || number-first < req.Limit); {
		var piece []byte
		piece, err = lines.ReadSlice('\n')
		if number >= first {
			text = append(text, piece...)
		}
		switch {
		case len(text) > maxRead || rest.N == 0:
			return nil, mistake("that is too much to read; ask for fewer lines, or use a command")
		case err == nil:
			number++
		case !errors.Is(err, io.EOF) && !errors.Is(err, bufio.ErrBufferFull):
			return nil, asMistake(sb, err)
		}
	}
	return &filesystem.FileContent{Content: strings.ToValidUTF8(strings.TrimSuffix(string(text), "\n"), "\uFFFD")}, nil
}

// Write creates or replaces a file.
func (b *Backend) Write(ctx context.Context, req *filesystem.WriteRequest) error {
	return b.call(ctx, "write_file", map[string]any{"path": req.FilePath, "content": req.Content})
}

// Edit replaces an exact text in a file.
func (b *Backend) Edit(ctx context.Context, req *filesystem.EditRequest) error {
	return b.call(ctx, "edit_file", map[string]any{
		"path": req.FilePath, "old_text": req.OldString, "new_text": req.NewString, "replace_all": req.ReplaceAll,
	})
}

// call uses one of the set's tools, which keep the changes to a file from undoing each other.
func (b *Backend) call(ctx context.Context, name string, arguments map[string]any) error {
	encoded, err := json.Marshal(arguments)
	if err != nil {
		return err
	}
	reply := b.byName[name].Call(ctx, encoded)
	if reply.IsError {
		return mistake(reply.Text)
	}
	return nil
}
