package catalog

// A Handle is embedded in a public type, so that this module's other packages can
// reach its catalog and users cannot.
type Handle struct{ of *Catalog }

// Handle returns one for c.
func (c *Catalog) Handle() Handle { return Handle{c} }

func (h Handle) unwrap() *Catalog { return h.of }

// Behind returns the catalog of a value that embeds a [Handle].
func Behind(holder interface{ unwrap() *Catalog }) *Catalog { return holder.unwrap() }
