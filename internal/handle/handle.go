// Package handle lets a public type carry a value that only this module's packages can reach. The public type
// embeds a [To], and an internal caller gets the value back with [Value].
package handle

// To is a handle to a value. A public type embeds it under an unexported alias, so that users cannot name the field.
type To[T any] struct{ value T }

// New returns a handle to value.
func New[T any](value T) To[T] { return To[T]{value} }

func (h To[T]) unwrap() T { return h.value }

// Value returns the value of the handle that holder embeds.
func Value[T any](holder interface{ unwrap() T }) T { return holder.unwrap() }
