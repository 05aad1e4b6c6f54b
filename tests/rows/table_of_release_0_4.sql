-- A streamed model's table as release 0.4 made and filled it. Every later release must open it.
CREATE TABLE message (
    id INTEGER PRIMARY KEY,
    stream_id VARCHAR(32) UNIQUE,
    stream_state VARCHAR(16) DEFAULT '' NOT NULL,
    stream_text TEXT DEFAULT '' NOT NULL,
    stream_message TEXT DEFAULT '' NOT NULL,
    stream_text_key VARCHAR(32) DEFAULT '' NOT NULL,
    stream_attempt INTEGER DEFAULT 0 NOT NULL,
    stream_ended_at BIGINT,
    stream_timeout REAL,
    stream_lane VARCHAR(64) UNIQUE,
    stream_slot VARCHAR(64) UNIQUE,
    stream_stopping BOOLEAN DEFAULT 0 NOT NULL
);
INSERT INTO message VALUES
    (1, 'aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa', 'failed', 'abc', 'Sorry.', '0123456789ab.352441c2', 1, 1799000000, NULL, NULL, NULL, 0),
    -- It has the lane "a", and the first slot of the owner "a".
    (2, 'bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb', 'running', 'abc', '', '0123456789ab+352441c2', 2, 9007199254740991, NULL,
        'ca978112ca1bbdcafac231b39a23dc4da786eff8', 'ca978112ca1bbdcafac231b39a23dc4da786eff800000000', 0);
