package gate

import (
	"slices"
	"sync"
)

// Every save looks for each remembered value, so a source that keeps rotating must not add to them for ever.
const (
	// maxRecentValues is how many of its latest values are remembered for each secret.
	maxRecentValues = 8
	// maxPinnedValues bounds those that are remembered besides, because a save was refused for them.
	maxPinnedValues = 64
	// maxSeenValues bounds them all, whatever names the sandbox's policies have had.
	maxSeenValues = 1024
)

// A seenValue is one value that an egress secret has had.
type seenValue struct {
	name, value string
	// isPinned says that the guest may hold it, so later values do not push it out.
	isPinned bool
}

// seenSecrets remembers the values that a sandbox's egress secrets have had, in memory only.
// The zero value is empty, and it is safe for concurrent use.
type seenSecrets struct {
	mu     sync.Mutex
	values []seenValue // oldest first
}

// add remembers a value. If there is no room, it forgets the oldest that is not pinned.
func (s *seenSecrets) add(name, value string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	recent := 0
	for _, seen := range s.values {
		if seen.name == name && seen.value == value {
			return
		}
		if seen.name == name && !seen.isPinned {
			recent++
		}
	}
	if recent == maxRecentValues || len(s.values) == maxSeenValues {
		oldest := slices.IndexFunc(s.values, func(seen seenValue) bool {
			return !seen.isPinned && (seen.name == name || recent < maxRecentValues)
		})
		s.values = slices.Delete(s.values, oldest, oldest+1)
	}
	s.values = append(s.values, seenValue{name: name, value: value})
}

// pin keeps the values that a secret has had so far, since a scan has found one of them.
func (s *seenSecrets) pin(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	pinned := 0
	for _, seen := range s.values {
		if seen.isPinned {
			pinned++
		}
	}
	for i, seen := range s.values {
		if seen.name == name && !seen.isPinned && pinned < maxPinnedValues {
			s.values[i].isPinned = true
			pinned++
		}
	}
}

func (s *seenSecrets) has(name string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.values, func(seen seenValue) bool { return seen.name == name })
}

func (s *seenSecrets) byName() map[string][]string {
	values := map[string][]string{}
	for _, seen := range s.list() {
		values[seen.name] = append(values[seen.name], seen.value)
	}
	return values
}

// pinned returns, by name, the values that a scan has found in the guest.
func (s *seenSecrets) pinned() map[string][]string {
	values := map[string][]string{}
	for _, seen := range s.list() {
		if seen.isPinned {
			values[seen.name] = append(values[seen.name], seen.value)
		}
	}
	return values
}

// list returns what a fork or a successor is to inherit.
func (s *seenSecrets) list() []seenValue {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.values)
}
