package e2b

import (
	"context"
	"net/http"
	"time"
)

// describe serves GET /sandboxes/{id}.
func (*Server) describe(r *http.Request, e *entry) (reply, error) {
	if err := e.refresh(r.Context()); err != nil {
		return reply{}, err
	}
	return reply{status: http.StatusOK, body: e.detail()}, nil
}

// kill serves DELETE /sandboxes/{id}.
func (*Server) kill(r *http.Request, e *entry) (reply, error) {
	return noContent, e.withLock(r.Context(), func(inst *instance) error {
		return e.killLocked(context.WithoutCancel(r.Context()), inst)
	})
}

// connect serves the routes connect and resume. It resumes a paused sandbox, and extends the timeout of a
// running sandbox but never shortens it.
func (s *Server) connect(r *http.Request, e *entry) (reply, error) {
	var req struct {
		Timeout            *float64
		Memory             *bool
		AutoPause          *bool
		CPUCount, MemoryMB unsupportedField
	}
	if err := decode(r.Body, &req); err != nil {
		return reply{}, err
	}
	timeout, err := s.timeoutOf(req.Timeout)
	if err != nil {
		return reply{}, err
	}
	err = refuseIfSet(map[string]unsupportedField{"a new cpuCount": req.CPUCount, "a new memoryMB": req.MemoryMB})
	if err != nil {
		return reply{}, err
	}
	if req.AutoPause != nil && *req.AutoPause != e.record.Load().AutoPause {
		return reply{}, unsupported("changing autoPause")
	}
	status := http.StatusOK
	err = e.withLock(r.Context(), func(inst *instance) error {
		if inst == nil {
			status = http.StatusCreated
			return e.resumeLocked(r.Context(), resumption{timeout: timeout, withMemory: onByDefault(req.Memory)})
		}
		if time.Now().Add(timeout).After(e.record.Load().EndAt) {
			return e.setTimeoutLocked(inst, timeout)
		}
		return nil
	})
	return reply{status: status, body: e.connection()}, err
}

// pause serves POST /sandboxes/{id}/pause.
func (*Server) pause(r *http.Request, e *entry) (reply, error) {
	var req struct {
		Memory *bool
		// RequireHealthyGuest is ignored, since a guest that does not answer cannot be paused in any case.
		RequireHealthyGuest bool
	}
	if err := decode(r.Body, &req); err != nil {
		return reply{}, err
	}
	return noContent, e.whileRunning(r.Context(), func(inst *instance) error {
		return e.pauseLocked(r.Context(), inst, onByDefault(req.Memory))
	})
}

// setTimeout serves POST /sandboxes/{id}/timeout.
func (s *Server) setTimeout(r *http.Request, e *entry) (reply, error) {
	var req struct{ Timeout *float64 }
	if err := decode(r.Body, &req); err != nil {
		return reply{}, err
	}
	if req.Timeout == nil {
		return reply{}, badRequest("no timeout")
	}
	timeout, err := s.timeoutOf(req.Timeout)
	if err != nil {
		return reply{}, err
	}
	return noContent, e.whileRunning(r.Context(), func(inst *instance) error {
		return e.setTimeoutLocked(inst, timeout)
	})
}
