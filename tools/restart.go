package tools

import (
	"context"
	"errors"
	"fmt"

	"github.com/sandbox/sandbox"
)

// maxRestarts bounds the restarts of a set's sandbox, since each gives the sandbox's log a new quota.
const maxRestarts = 32

// canRestart reports whether a sandbox that ended with cause may be restarted. It may not if its owner
// closed it, or if a limit that its owner set ended it.
func canRestart(cause error) bool {
	isAtALimit := errors.Is(cause, sandbox.ErrExpired) || errors.Is(cause, sandbox.ErrNotRecorded)
	return errors.Is(cause, sandbox.ErrDead) && !isAtALimit
}

// keepFiles makes an ephemeral sandbox's files outlive its engine, so that a restart can use them.
func keepFiles(ctx context.Context, sb sandbox.Sandbox) {
	// On an engine that keeps nothing, the restart fails and says so.
	_ = sb.Keep(ctx, sandbox.KeepOptions{Filesystem: true})
}

// restartIfDead replaces a sandbox that has died with a new sandbox that has its files. It takes every slot
// of s.calls, so the caller must hold none.
func (s *Set) restartIfDead(ctx context.Context) {
	if !canRestart(s.Sandbox().Err()) {
		return
	}
	if err := s.calls.Acquire(ctx, maxCalls); err != nil {
		return
	}
	defer s.calls.Release(maxCalls)
	dead := s.Sandbox()
	if !canRestart(dead.Err()) || s.restarts == maxRestarts { // another call may have been first
		return
	}
	s.restarts++
	next, err := dead.Restart(context.WithoutCancel(ctx)) // it is for the later calls too
	if err != nil {
		s.announce("The sandbox has died, and could not be started again: " + messageOf(err))
		return
	}
	s.mu.Lock()
	s.sb = next
	clear(s.jobs)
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

// announceLosses announces what sb lacks of its last save.
func (s *Set) announceLosses(sb sandbox.Sandbox) {
	for _, loss := range sb.Info().Losses {
		s.announce("Tell the user that some earlier work is missing: " + loss)
	}
}

// announce adds a note to the next reply, whichever tool that reply is from.
func (s *Set) announce(note string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.announcements = append(s.announcements, shorten(withoutHostPaths(note, ""), 0, maxNote))
}

// addAnnouncements moves the waiting announcements into r.
func (s *Set) addAnnouncements(r *reply) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r.notes = append(r.notes, s.announcements...)
	s.announcements = nil
}
