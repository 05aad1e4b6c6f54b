from django.db import models

from resumable_sync.models import StreamedModel

from .stand_in import ask_the_model


class Chat(models.Model):
    id = models.UUIDField(primary_key=True)
    visitor = models.CharField(max_length=32, db_index=True)  # stands for your user


class Message(StreamedModel):
    chat = models.ForeignKey(Chat, models.CASCADE)
    question = models.TextField()
    stream_recovers = True  # after a deploy or a kill, ask again

    def stream_source(self):
        turns = self.chat.message_set.filter(pk__lte=self.pk).order_by("pk")
        return ask_the_model(list(turns.values_list("question", "stream_text")))
