package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/interpreter"
)

func languageOf(name string) interpreter.Language {
	if name = strings.ToLower(name); name == "js" {
		return interpreter.JavaScript
	}
	return cmp.Or(interpreter.Language(name), interpreter.Python)
}

// defaultContext is named after its language, and started when it is first wanted.
func (g *guest) defaultContext(ctx context.Context, language interpreter.Language) (*interpreter.Context, error) {
	g.starting.Lock()
	defer g.starting.Unlock()
	c, err := interpreter.Open(ctx, g.Sandbox, string(language))
	if errors.Is(err, sandbox.ErrNotFound) {
		return g.startContext(ctx, interpreter.Options{Name: string(language), Language: language})
	}
	return c, err
}

const maxContexts = 32

// startContext needs g.starting.
func (g *guest) startContext(ctx context.Context, opts interpreter.Options) (*interpreter.Context, error) {
	switch all, err := interpreter.List(ctx, g.Sandbox); {
	case err != nil:
		return nil, err
	case len(all) >= maxContexts:
		return nil, refusal(http.StatusTooManyRequests, "a sandbox may have %d contexts; remove one first", maxContexts)
	}
	return interpreter.Start(ctx, g.Sandbox, opts)
}

func execute(w http.ResponseWriter, r *http.Request, g *guest) error {
	var asked struct {
		Code, Language string
		ContextID      string            `json:"context_id"`
		EnvVars        map[string]string `json:"env_vars"`
	}
	if err := decode(http.MaxBytesReader(w, r.Body, maxBody), &asked); err != nil {
		return err
	}
	var c *interpreter.Context
	var err error
	switch {
	case asked.ContextID == "":
		c, err = g.defaultContext(r.Context(), languageOf(asked.Language))
	case asked.Language != "":
		err = badRequest("give a context or a language, not both")
	default:
		c, err = interpreter.Open(r.Context(), g.Sandbox, asked.ContextID)
	}
	// The SDKs drop the message of most statuses, so a language that is not there is the cell's error.
	if err != nil && !errors.Is(err, errors.ErrUnsupported) && !errors.Is(err, sandbox.ErrCommandNotFound) {
		return err
	}

	// Nothing is sent while a cell is silent, since a client's timeout goes by that.
	w.Header().Set("Content-Type", "application/x-ndjson")
	control := http.NewResponseController(w)
	send := func(kind string, line map[string]any) (size int) {
		line["type"] = kind
		text, _ := json.Marshal(line)      // it has been decoded from JSON
		_, _ = w.Write(append(text, '\n')) // the request's context ends with the client, and interrupts the cell
		_ = control.Flush()
		return len(text)
	}
	_ = control.Flush()
	if lines := g.entry.takeUntoldLosses(r.Context()); lines != "" {
		send("stderr", map[string]any{"text": lines, "timestamp": time.Now().UnixNano()})
	}
	var execution interpreter.Execution
	if err == nil {
		running, stop := context.WithCancelCause(r.Context())
		defer stop(nil)
		results := hold{tenant: g.tenant, most: maxKeptResults}
		defer results.release()
		execution, err = c.Run(running, asked.Code, interpreter.RunOptions{
			Env: asked.EnvVars,
			OnOutput: func(out interpreter.Output) {
				send(map[bool]string{false: "stdout", true: "stderr"}[out.Stderr], map[string]any{"text": out.Text, "timestamp": time.Now().UnixNano()})
			},
			OnResult: func(result interpreter.Result) {
				if err := results.add(send("result", formsOf(result))); err != nil {
					stop(err)
				}
			},
		})
		if cause := context.Cause(running); err != nil && cause != nil {
			err = fmt.Errorf("%w: %w", cause, err)
		}
	}
	if r.Context().Err() != nil || g.Err() != nil {
		panic(http.ErrAbortHandler) // the end of the body would say that the cell had finished
	}
	if err != nil {
		execution.Error = &interpreter.Error{Name: "InterpreterError", Value: err.Error()}
	}
	if failure := execution.Error; failure != nil {
		send("error", map[string]any{"name": failure.Name, "value": failure.Value, "traceback": failure.Traceback})
	}
	send("number_of_executions", map[string]any{"execution_count": execution.Count})
	return nil
}

func formsOf(r interpreter.Result) map[string]any {
	forms := map[string]any{"is_main_result": r.IsMain}
	for name, text := range map[string]string{"text": r.Text, "html": r.HTML, "markdown": r.Markdown, "svg": r.SVG, "latex": r.LaTeX} {
		if text != "" {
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

func describeContext(info interpreter.Info) map[string]any {
	return map[string]any{"id": info.ID, "language": info.Language, "cwd": info.Dir}
}

func listContexts(w http.ResponseWriter, r *http.Request, g *guest) error {
	all, err := interpreter.List(r.Context(), g.Sandbox)
	if err != nil {
		return err
	}
	described := []map[string]any{}
	for _, info := range all {
		described = append(described, describeContext(info))
	}
	writeJSON(w, http.StatusOK, described)
	return nil
}

func createContext(w http.ResponseWriter, r *http.Request, g *guest) error {
	var asked struct{ Language, Cwd string }
	if err := decode(http.MaxBytesReader(w, r.Body, maxBody), &asked); err != nil {
		return err
	}
	g.starting.Lock()
	c, err := g.startContext(r.Context(), interpreter.Options{Language: languageOf(asked.Language), Dir: asked.Cwd})
	g.starting.Unlock()
	if err == nil {
		writeJSON(w, http.StatusOK, describeContext(c.Info()))
	}
	return err
}

func onContext(act func(*interpreter.Context, context.Context) error) guestHandler {
	return func(w http.ResponseWriter, r *http.Request, g *guest) error {
		c, err := interpreter.Open(r.Context(), g.Sandbox, r.PathValue("id"))
		if err == nil {
			err = act(c, r.Context())
		}
		if err == nil {
			w.WriteHeader(http.StatusNoContent)
		}
		return err
	}
}

var deleteContext, restartContext = onContext((*interpreter.Context).Close), onContext((*interpreter.Context).Restart)
