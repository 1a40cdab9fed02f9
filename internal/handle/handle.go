// Package handle lets a public type carry what only this module's packages can reach.
package handle

// To is for embedding, under an alias that is not exported.
type To[T any] struct{ value T }

// New returns a handle to value.
func New[T any](value T) To[T] { return To[T]{value} }

func (h To[T]) unwrap() T { return h.value }

// Behind returns what the handle that holder embeds was made for.
func Behind[T any](holder interface{ unwrap() T }) T { return holder.unwrap() }
