package e2b

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/interpreter"
)

// An executeRequest asks for one cell to be run.
type executeRequest struct {
	Code, Language string
	ContextID      string            `json:"context_id"`
	EnvVars        map[string]string `json:"env_vars"`
}

// contextFor returns the context in which req is to run.
func (inst *instance) contextFor(ctx context.Context, req executeRequest) (*interpreter.Context, error) {
	if req.ContextID == "" {
		return inst.defaultContext(ctx, parseLanguage(req.Language))
	}
	if req.Language != "" {
		return nil, badRequest("give a context or a language, not both")
	}
	return inst.openContext(ctx, req.ContextID)
}

// execute serves POST /execute. It runs a cell, and streams the outcome as lines of JSON.
func execute(w http.ResponseWriter, r *http.Request, inst *instance) error {
	var req executeRequest
	if err := decode(http.MaxBytesReader(w, r.Body, maxBody), &req); err != nil {
		return err
	}
	c, err := inst.contextFor(r.Context(), req)
	// The SDKs drop the message of most statuses, so a missing language is reported as the cell's error.
	isLanguageMissing := errors.Is(err, errors.ErrUnsupported) || errors.Is(err, sandbox.ErrCommandNotFound)
	if err != nil && !isLanguageMissing {
		return err
	}

	// No keepalive is sent while a cell is silent, since a client's timeout measures that silence.
	w.Header().Set("Content-Type", "application/x-ndjson")
	out := newCellStream(w)
	defer out.flushLines() // so that no timer writes after the handler has returned
	out.flush()
	if lines := inst.entry.takeUnreportedLosses(r.Context()); lines != "" {
		out.sendOutput(interpreter.Output{Stderr: true, Text: lines})
	}
	var execution interpreter.Execution
	if !isLanguageMissing {
		results := memoryShare{tenant: inst.tenant, most: maxKeptResults}
		defer results.release()
		execution, err = runCell(r.Context(), c, req, out, &results)
	}
	out.flushLines()
	if r.Context().Err() != nil || inst.Err() != nil {
		panic(http.ErrAbortHandler) // a proper end of the body would say that the cell had finished
	}
	if err != nil {
		execution.Error = &interpreter.Error{Name: "InterpreterError", Value: messageOf(err)}
	}
	if failure := execution.Error; failure != nil {
		out.send("error", map[string]any{"name": failure.Name, "value": failure.Value, "traceback": failure.Traceback})
	}
	out.send("number_of_executions", map[string]any{"execution_count": execution.Count})
	return nil
}

// runCell runs a cell, and sends its output and results to out. It counts the results in the memory
// share, and interrupts the cell if the tenant has no more memory for them.
func runCell(
	ctx context.Context, c *interpreter.Context, req executeRequest, out *cellStream, results *memoryShare,
) (interpreter.Execution, error) {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	execution, err := c.Run(ctx, req.Code, interpreter.RunOptions{
		Env:      req.EnvVars,
		OnOutput: out.sendOutput,
		OnResult: func(result interpreter.Result) {
			out.flushLines()
			size := out.send("result", describeResult(result))
			if err := results.add(size); err != nil {
				stop(err)
			}
		},
	})
	if cause := context.Cause(ctx); err != nil && cause != nil {
		return execution, fmt.Errorf("%w: %w", cause, err)
	}
	return execution, err
}

// A cellStream is the answer to POST /execute. It ignores errors in writing, since the request's context
// ends when the client leaves, and that interrupts the cell.
type cellStream struct {
	stdout, stderr lineJoiner

	// mu guards w.
	mu sync.Mutex
	w  http.ResponseWriter
}

func newCellStream(w http.ResponseWriter) *cellStream {
	s := &cellStream{w: w}
	sender := func(kind string) func(string) {
		return func(text string) { s.send(kind, map[string]any{"text": text, "timestamp": time.Now().UnixNano()}) }
	}
	s.stdout.send, s.stderr.send = sender("stdout"), sender("stderr")
	return s
}

// send writes one line of the given type, and returns its size.
func (s *cellStream) send(kind string, line map[string]any) (size int) {
	line["type"] = kind
	text, _ := json.Marshal(line) // cannot fail, since all of it was decoded from JSON
	s.mu.Lock()
	defer s.mu.Unlock()
	_, _ = s.w.Write(append(text, '\n'))
	s.flush()
	return len(text)
}

func (s *cellStream) sendOutput(output interpreter.Output) {
	if output.Stderr {
		s.stderr.add(output.Text)
	} else {
		s.stdout.add(output.Text)
	}
}

func (s *cellStream) flushLines() {
	s.stdout.flush()
	s.stderr.flush()
}

func (s *cellStream) flush() { _ = http.NewResponseController(s.w).Flush() }

// unquoted takes the quotes off the text of a string, as E2B does. Its escapes stay.
func unquoted(text string) string {
	if len(text) >= 2 && text[0] == text[len(text)-1] && (text[0] == '\'' || text[0] == '"') {
		return text[1 : len(text)-1]
	}
	return text
}

// describeResult returns each form of a result under E2B's name for it. A table goes by columns.
func describeResult(r interpreter.Result) map[string]any {
	forms := map[string]any{"is_main_result": r.IsMain}
	texts := map[string]string{
		"text": unquoted(r.Text), "html": r.HTML, "markdown": r.Markdown, "svg": r.SVG, "latex": r.LaTeX,
	}
	for name, text := range texts {
		if text != "" || name == "text" && r.Text != "" {
			forms[name] = text
		}
	}
	for name, data := range map[string][]byte{"png": r.PNG, "jpeg": r.JPEG, "pdf": r.PDF} {
		if data != nil {
			forms[name] = data
		}
	}
	if r.JSON != nil {
		forms["json"] = r.JSON
	}
	if r.Chart != nil {
		forms["chart"] = r.Chart
	}
	if r.Table != nil {
		columns := map[string][]any{}
		for i, name := range r.Table.Columns {
			columns[name] = []any{}
			for _, row := range r.Table.Rows {
				columns[name] = append(columns[name], row[i])
			}
		}
		forms["data"] = columns
	}
	return forms
}
