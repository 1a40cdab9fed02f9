//go:build linux

package intercept

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// A measurement stops the guest's file calls. One of up to fewNames is quick enough to repeat whenever it may help.
	fewNames = 5000
	// restFactor is how many times its own duration a measurement is otherwise good for.
	restFactor = 20
	// The measurements that a guest's calls need may take one part in pacedShare of the time, after pacedBurst of them.
	pacedShare, pacedBurst = 10, time.Second

	// fastestGrowth, in bytes a second, says how soon files could have reached a size.
	fastestGrowth               = 2 << 30
	shortestWatch, longestWatch = 20 * time.Millisecond, time.Second
	// leastMargin is how far the files may pass a small limit before the sandbox is ended.
	leastMargin = 32 << 20
)

// usage is a measurement of the files, and what has happened since.
type usage struct {
	measured tally
	// charged is the most that the calls since can have added.
	charged       int64
	mayHaveShrunk bool
	// goodUntil is when it becomes worth its cost to measure again without a reason.
	goodUntil time.Time
	// hostLost adds up each fall in the free space of the host's disk, whoever caused it.
	hostLost int64
}

func (u *usage) estimate() int64 { return u.measured.bytes + u.charged }

func (u *usage) isOld() bool { return !time.Now().Before(u.goodUntil) }

func (u *usage) isQuickToMeasure() bool { return u.measured.names <= fewNames }

// mayBeTooHigh reports whether a new measurement could find less than the estimate.
func (u *usage) mayBeTooHigh() bool {
	return u.charged > 0 || u.mayHaveShrunk || u.isOld() || u.measured.hasDeleted && u.isQuickToMeasure()
}

// A pace bounds the time that a guest can make the server spend on measurements.
type pace struct {
	// next is the earliest that another may begin.
	next time.Time
}

func (p *pace) spend(began time.Time, took time.Duration) {
	if earliest := began.Add(-pacedShare * pacedBurst); p.next.Before(earliest) {
		p.next = earliest
	}
	p.next = p.next.Add(pacedShare * took)
}

// remeasurePaced keeps the guest waiting if it has asked too often, since an old measurement could refuse it space that
// it has freed. It releases s.mu meanwhile, so that Watch and Used go on. No other call is answered before it returns.
func (s *Server) remeasurePaced() {
	if wait := time.Until(s.pace.next); wait > 0 {
		s.mu.Unlock()
		time.Sleep(wait)
		s.mu.Lock()
	}
	began := time.Now()
	s.remeasure()
	s.pace.spend(began, time.Since(began))
}

// remeasure keeps the estimate if it fails, and ends the sandbox, whose limit could not otherwise hold.
func (s *Server) remeasure() {
	began := time.Now()
	found, err := s.measure()
	if err != nil {
		s.fail(fmt.Errorf("measure the sandbox's files for its disk limit: %w", err))
		return
	}
	s.usage = usage{measured: found, goodUntil: time.Now().Add(restFactor * time.Since(began))}
}

func (s *Server) hasRoomFor(cost int64) bool { return s.usage.estimate()+cost <= s.Limit }

// reserve charges for a call that adds at most cost bytes, or fails with ENOSPC. It measures before it refuses, since
// charges are upper bounds and nothing is subtracted for what is deleted.
func (s *Server) reserve(cost int64) error {
	if s.Limit == 0 || cost == 0 {
		return nil
	}
	if !s.hasRoomFor(cost) && cost <= s.Limit && s.usage.mayBeTooHigh() {
		s.remeasurePaced()
	}
	if !s.hasRoomFor(cost) {
		return unix.ENOSPC
	}
	s.usage.charged += cost
	return nil
}

// Used returns how many bytes count toward the limit. For many files, it may be some seconds since any that were
// deleted have been subtracted.
func (s *Server) Used() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.usage.isOld() || s.usage.isQuickToMeasure() {
		s.remeasure()
	}
	return s.usage.estimate()
}

// Watch waits until the sandbox must be ended, and returns why.
//
// A write through a mapping into a file's holes is no system call, so nothing can refuse it. Watch notices such growth
// by what it takes from the host's disk, which is cheap to ask, and measures when that could amount to too much.
func (s *Server) Watch() error {
	if s.Limit == 0 {
		return <-s.failed
	}
	ceiling := s.Limit + max(s.Limit/8, leastMargin)
	free, room := s.hostFree(), ceiling
	for {
		wait := time.Duration(float64(room) / fastestGrowth * float64(time.Second))
		select {
		case err := <-s.failed:
			return err
		case <-time.After(min(max(wait, shortestWatch), longestWatch)):
		}
		before := free
		free = s.hostFree()
		room = s.roomBelow(ceiling, max(0, before-free))
		if room < 0 {
			return fmt.Errorf("the sandbox was ended because its files took %d MiB, past its disk limit of %d MiB",
				(ceiling-room)>>20, s.Limit>>20)
		}
	}
}

// roomBelow notes that the host's disk has lost some space, and returns how far the files are at least from ceiling.
// That is negative only if they have just been measured.
func (s *Server) roomBelow(ceiling, lost int64) int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.usage.hostLost += lost
	if s.usage.measured.bytes+s.usage.hostLost > ceiling {
		s.remeasure()
	}
	return ceiling - s.usage.measured.bytes - s.usage.hostLost
}

func (s *Server) hostFree() int64 {
	var stat unix.Statfs_t
	_ = unix.Fstatfs(int(s.changes.Fd()), &stat) // a failure reads as a loss of all, which leads to a measurement
	return int64(stat.Bfree) * stat.Bsize
}
