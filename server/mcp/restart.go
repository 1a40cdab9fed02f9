package mcp

import (
	"context"
	"errors"
	"fmt"

	"github.com/sandbox/sandbox"
)

// maxRestarts bounds them, since each gives the sandbox's log a new quota.
const maxRestarts = 32

// canRestart is false of a sandbox that its owner closed, or that a limit of its owner's ended.
func canRestart(cause error) bool {
	isAtALimit := errors.Is(cause, sandbox.ErrExpired) || errors.Is(cause, sandbox.ErrNotRecorded)
	return errors.Is(cause, sandbox.ErrDead) && !isAtALimit
}

// keepFiles has an ephemeral sandbox's files outlive its engine, for a restart.
func keepFiles(ctx context.Context, sb sandbox.Sandbox) {
	_ = sb.Keep(ctx, sandbox.KeepOptions{Filesystem: true}) // on an engine that keeps nothing, the restart fails and says so
}

// restartIfDead replaces a sandbox that has died with one that has its files. The caller must have no turn.
func (s *Server) restartIfDead(ctx context.Context) {
	if !canRestart(s.Sandbox().Err()) || s.calls.Acquire(ctx, maxCalls) != nil {
		return
	}
	defer s.calls.Release(maxCalls)
	dead := s.Sandbox()
	if !canRestart(dead.Err()) || s.restarts == maxRestarts { // another call may have been first
		return
	}
	s.restarts++
	next, err := dead.Restart(ctx)
	if err != nil {
		s.announce(fmt.Sprintf("The sandbox has died, and could not be started again: %v", err))
		return
	}
	s.mu.Lock()
	s.sb = next
	s.mu.Unlock()

	what := "The sandbox died"
	if errors.Is(dead.Err(), sandbox.ErrOutOfMemory) {
		what = fmt.Sprintf("The sandbox ran out of its %d MiB of memory", dead.Info().Limits.Memory>>20)
	}
	files := "all its files"
	if len(next.Info().Losses) > 0 {
		files = "the files that could be saved"
	}
	s.announce(fmt.Sprintf("%s, and has been started again with %s. Its programs have ended, and the variables "+
		"are lost. You can go on, or roll back to a snapshot.", what, files))
	s.announceLosses(next)
}

func (s *Server) announceLosses(sb sandbox.Sandbox) {
	for _, loss := range sb.Info().Losses {
		s.announce("Tell the user that some earlier work is missing: " + loss)
	}
}

// announce has the next reply carry a note, whichever tool that is from.
func (s *Server) announce(note string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.announcements = append(s.announcements, shorten(note, 0, maxNote))
}

func (s *Server) addAnnouncements(r *reply) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r.notes, s.announcements = append(r.notes, s.announcements...), nil
}
