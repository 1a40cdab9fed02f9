package e2b

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/url"
	"slices"
	"sort"
	"strconv"
	"sync"
	"time"
)

// A logEntry is one line of a build's log.
type logEntry struct {
	Timestamp time.Time `json:"timestamp"`
	Level     string    `json:"level"`
	Message   string    `json:"message"`
	Step      string    `json:"step,omitzero"`
}

const (
	maxLogLine = 2 << 10
	// maxBuildOutput bounds what a log has of the steps' output, where each line counts for logEntryCost more.
	maxBuildOutput, logEntryCost = 2 * mebibyte, 100
)

// A buildLog collects the lines of a build. As an [io.Writer] it takes the output of the present step.
type buildLog struct {
	mu      sync.Mutex
	entries []logEntry
	step    string
	// line is the output since the last line break, and outputSize counts against maxBuildOutput.
	line       []byte
	outputSize int
}

func (l *buildLog) Write(data []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, b := range data {
		if b == '\n' || b == '\r' || len(l.line) == maxLogLine {
			l.endLineLocked()
		}
		if b != '\n' && b != '\r' {
			l.line = append(l.line, b)
		}
	}
	return len(data), nil
}

func (l *buildLog) endLineLocked() {
	if len(l.line) > 0 && l.outputSize <= maxBuildOutput {
		l.addLocked("info", string(l.line))
		if l.outputSize += len(l.line) + logEntryCost; l.outputSize > maxBuildOutput {
			l.addLocked("warn", "the rest of the steps' output is left out")
		}
	}
	l.line = l.line[:0]
}

func (l *buildLog) addLocked(level, message string) {
	l.entries = append(l.entries, logEntry{time.Now().UTC(), level, message, l.step})
}

// note adds a line of the server's own, from which on the output is that of step.
func (l *buildLog) note(step, level, message string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.endLineLocked()
	l.step = step
	l.addLocked(level, fmt.Sprintf("%.*s", maxLogLine, message))
}

// all returns the lines so far, which the caller must not change.
func (l *buildLog) all() []logEntry {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clip(l.entries)
}

func (s *Server) buildLogsOf(t *tenant) recordStore[[]logEntry] {
	return recordStoreOf[[]logEntry](s, t, "build-logs")
}

// findLog returns the build that a request names, and its log.
func (s *Server) findLog(r *http.Request, t *tenant, bt *builtTemplate) (*templateBuild, []logEntry, error) {
	b := bt.build(r.PathValue("build"))
	if b == nil {
		return nil, nil, statusError(http.StatusNotFound, "build %.64q was not found", r.PathValue("build"))
	}
	t.mu.Lock()
	running := t.builds[b.ID]
	t.mu.Unlock()
	if running != nil {
		return b, running.log.all(), nil
	}
	entries, err := s.buildLogsOf(t).get(b.ID)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return b, entries, err
}

// logPage returns as many entries as a query allows, from the number that one of its parameters gives.
func logPage(query url.Values, parameter string, entries []logEntry, indexOf func(int64) int) ([]logEntry, error) {
	from, fromErr := strconv.ParseInt(cmp.Or(query.Get(parameter), "0"), 10, 64)
	limit, limitErr := strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(pageSize)))
	if fromErr != nil || limitErr != nil || from < 0 || limit < 0 {
		return nil, badRequest("the %s or the limit is malformed", parameter)
	}
	entries = entries[indexOf(from):]
	return append([]logEntry{}, entries[:min(len(entries), limit, pageSize)]...), nil
}

// buildStatus serves GET /templates/{name}/builds/{build}/status.
func (s *Server) buildStatus(r *http.Request, t *tenant, bt *builtTemplate) (reply, error) {
	b, all, err := s.findLog(r, t, bt)
	if err != nil {
		return reply{}, err
	}
	entries, err := logPage(r.URL.Query(), "logsOffset", all, func(offset int64) int {
		return int(min(offset, int64(len(all))))
	})
	lines := []string{}
	for _, entry := range entries {
		lines = append(lines, entry.Message)
	}
	body := map[string]any{"templateID": bt.ID, "buildID": b.ID, "status": b.Status, "logEntries": entries, "logs": lines}
	if b.Status == statusFailed {
		body["reason"] = b.Failure
	}
	return reply{status: http.StatusOK, body: body}, err
}

// buildLogs serves GET /templates/{name}/builds/{build}/logs, whose cursor is a time in milliseconds.
func (s *Server) buildLogs(r *http.Request, t *tenant, bt *builtTemplate) (reply, error) {
	_, all, err := s.findLog(r, t, bt)
	if err != nil {
		return reply{}, err
	}
	entries, err := logPage(r.URL.Query(), "cursor", all, func(cursor int64) int {
		return sort.Search(len(all), func(i int) bool { return all[i].Timestamp.UnixMilli() >= cursor })
	})
	return reply{status: http.StatusOK, body: map[string]any{"logs": entries}}, err
}
